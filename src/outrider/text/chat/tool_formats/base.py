"""What a tool format provides, and what the formats have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.core.grammar import Structure
from outrider.core.markers import CALL_CLOSE, CALL_OPEN
from outrider.text.chat.conversation import Tool, schema_text
from outrider.text.chat.scanner import Reading, Scanner

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


class Rules:
    """A Lark grammar in the making. `ANY_TEXT` is always defined."""

    def __init__(self) -> None:
        self.lines = ["ANY_TEXT: /(?s:.*)/"]
        self.parts: dict[str, Structure] = {}

    def add(self, name: str, *alternatives: str) -> None:
        self.lines.append(f"{name}: {' | '.join(alternatives)}")

    def embed(self, structure: Structure) -> str:
        self.parts[name := f"part{len(self.parts)}"] = structure
        return f"@{name}"

    def value(self, schema: Mapping[str, Any], tool: Tool, fallback: str) -> str:
        text = schema_text(schema, "tools")
        return self.embed(Structure("json_schema", text, None if tool.strict else fallback))

    def arguments(self, tool: Tool) -> str:
        """A tool takes the arguments that it lists, unless it says that it takes more."""
        schema = tool.schema
        if "properties" in schema and not _COMBINERS & schema.keys():
            schema.setdefault("additionalProperties", False)
        return self.value(schema, tool, '{"type":"object"}')


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ToolFormat(ABC):
    name: str

    @abstractmethod
    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        """Add the rule `calls`, and `text_or_calls`, which is free until a call begins."""

    @abstractmethod
    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        """Read any calls, and with `after_text` the text that may come before them."""


class TaggedFormat(ToolFormat):
    """Each call stands between <tool_call> tags."""

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("body", *(self._body(rules, tool) for tool in tools))
        rules.add("call", f'"\\n" body "\\n{CALL_CLOSE}"')
        more = f'("\\n{CALL_OPEN}" call)*' if parallel else ""
        rules.add("calls", f'"{CALL_OPEN}" call {more}')
        rules.add("text_and_tag[lazy]", f'ANY_TEXT "{CALL_OPEN}"')
        rules.add("text_or_calls", "ANY_TEXT", f"text_and_tag call {more}")

    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        by_name = {tool.name: tool for tool in tools}
        if after_text:
            opened = yield from scanner.until(CALL_OPEN, scanner.sink("text"), trim=True)
        else:
            opened = yield from scanner.takes(CALL_OPEN)
        if not opened:
            return
        while opened:
            yield from self._read_body(scanner, by_name)
            opened = (yield from scanner.word_until(CALL_OPEN)) is not None

    @abstractmethod
    def _body(self, rules: Rules, tool: Tool) -> str: ...

    @abstractmethod
    def _read_body(self, scanner: Scanner, tools: Mapping[str, Tool]) -> Reading[None]: ...
