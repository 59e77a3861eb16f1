"""What a tool format provides, and what the formats have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.core.errors import RequestError
from outrider.core.grammar import MAX_GRAMMAR_BYTES, Structure
from outrider.core.markers import CALL_CLOSE, CALL_OPEN
from outrider.text.chat.conversation import Tool, schema_text
from outrider.text.chat.messages import Messages
from outrider.text.chat.scanner import Reading, Scanner
from outrider.text.chat.tool_formats.parameters import Parameters

# llguidance keeps what a rule has seen in 64 bits.
MOST_IN_ANY_ORDER = 64


class Rules:
    """A Lark grammar in the making. `ANY_TEXT` is always defined."""

    def __init__(self) -> None:
        self.lines = ["ANY_TEXT: /(?s:.*)/"]
        self.parts: dict[Structure, str] = {}
        self._schema_bytes = self._rule_bytes = 0

    def add(self, name: str, *alternatives: str) -> None:
        self.lines.append(f"{name}: {' | '.join(alternatives)}")
        self._rule_bytes += len(self.lines[-1])
        _require_small(self._rule_bytes)

    def embed(self, structure: Structure) -> str:
        return "@" + self.parts.setdefault(structure, f"part{len(self.parts)}")

    def value(self, schema: Mapping[str, Any], tool: Tool, fallback: str) -> str:
        text = schema_text(schema, "tools")
        self._schema_bytes += len(text)
        _require_small(self._schema_bytes)
        return self.embed(Structure("json_schema", text, None if tool.strict else fallback))

    def arguments(self, tool: Tool) -> str:
        """A JSON object. Held to the schema's order, a model would lose the optional arguments
        that it thinks of late, so only a strict tool is.
        """
        parameters, schema = Parameters(tool), tool.schema
        if parameters.closed and not tool.strict and len(parameters.schemas) <= MOST_IN_ANY_ORDER:
            values = [self.value(parameters.standalone(n), tool, "{}") for n in parameters.schemas]
            keys = [literal(f"{literal(name)}: ") for name in parameters.schemas]
            pairs = list(map(" ".join, zip(keys, values, strict=True)))
            return f'"{{" {self.in_any_order(pairs, parameters.required, ", ")} "}}"'
        if parameters.closed and "properties" in schema:
            schema["additionalProperties"] = False
        return self.value(schema, tool, '{"type":"object"}')

    def in_any_order(self, items: Sequence[str], required: int, separator: str) -> str:
        """Each at most once, and the first `required` once. Too many of them keep their order,
        which only works without a separator.
        """
        if not items or len(items) > MOST_IN_ANY_ORDER:
            return " ".join(f"({item}){'?' * (i >= required)}" for i, item in enumerate(items))
        one, rest = f"one{len(self.lines)}", f"rest{len(self.lines)}"
        each = (f"{x} {rest}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(items))
        more = f"{literal(separator) if separator else ''} {one}::_"
        self.add(f"{one}::_ ", *each)
        self.add(
            f"{rest}::_ ",
            f'"" %if is_ones([0:{required}])' if required else '""',
            f"{more} %if not(is_ones([0:{len(items)}]))",
        )
        return f"({one}::0x0){'' if required else '?'}"


def _require_small(size: int) -> None:
    """Checked as the grammar grows, since parameters repeat what they share."""
    if size > MAX_GRAMMAR_BYTES:
        limit = f"the limit of {MAX_GRAMMAR_BYTES >> 20} MiB"
        raise RequestError(f"the schemas of the tools are over {limit}", "tools")


def token(index: int) -> str:
    return f"<[{index}]>"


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

    def history(self, messages: Messages) -> Messages:
        """Earlier calls and their results, as the template wants them. It may change its input."""
        return messages

    def described(self, tool: dict[str, Any]) -> dict[str, Any]:
        """The same for a tool."""
        return tool

    def finished(self, prompt: str) -> str:
        """The prompt, from what the template made of those."""
        return prompt


class TaggedFormat(ToolFormat):
    """Each call stands between <tool_call> tags."""

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("body", *(self._body(rules, tool) for tool in tools))
        rules.add("call", f'"\\n" body "\\n{CALL_CLOSE}"')
        rules.add("GAP", r"/\n{1,2}/")
        more = f'(GAP? "{CALL_OPEN}" call)* GAP?' if parallel else ""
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
