"""Parses the calls of DeepSeek-V3, R1 and V3.1: a name and JSON, between marker tokens.

Their templates list no tools, so the system message does, under the headings of the model card.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages, as_json, with_instructions
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.parameters import json_arguments_rule
from outrider.frontend.chat.tool_parsers.sections import SectionToolParser
from outrider.structured_output.source import literal
from outrider.text.control_tokens import DEEPSEEK_TAGS

CALLS_OPEN, _CALLS_CLOSE, _CALL_OPEN, _CALL_CLOSE, _SEPARATOR = DEEPSEEK_TAGS


class DeepSeekToolParser(SectionToolParser):
    """Before V3.1, the JSON is `fenced` as in Markdown. Some templates want it `as_text`."""

    name = "DeepSeek"
    opening, before_first, closing = CALLS_OPEN, _CALL_OPEN, _CALLS_CLOSE

    def __init__(self, fenced: bool, as_text: bool) -> None:
        self._as_text = as_text
        self.between = "\n" * fenced + _CALL_OPEN
        self._before_name, self._after_name, self._end = (
            (f"function{_SEPARATOR}", "\n```json\n", f"\n```{_CALL_CLOSE}")
            if fenced
            else ("", _SEPARATOR, _CALL_CLOSE)
        )

    def spelled(self, name: str, arguments: str) -> str:
        return f"{_CALL_OPEN}{self._before_name}{name}{self._after_name}{arguments}{self._end}"

    def adapt_messages(self, messages: Messages) -> Messages:
        for message in messages if self._as_text else ():
            for function in (call["function"] for call in message.get("tool_calls", ())):
                if not isinstance(function["arguments"], str):
                    function["arguments"] = as_json(function["arguments"])
        return messages

    def introduce_tools(self, messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
        sections = [
            f"### {each['name']}\nDescription: {each['description']}\n\n"
            f"Parameters: {as_json(each['parameters'])}"
            for each in (tool["function"] for tool in tools)
        ]
        example = self.opening + self.spelled("the tool's name", "its arguments in JSON")
        usage = f"Call tools in exactly this form:\n{example}{self.closing}"
        return with_instructions(messages, "\n\n".join(["## Tools", *sections, usage]))

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        head = literal(self._before_name + tool.name + self._after_name)
        return f"{head} {json_arguments_rule(grammar, tool)} {literal(self._end)}"

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        yield from scanner.accept(self._before_name, after_space=False)
        if name := (yield from scanner.read_until(self._after_name)):
            yield from scanner.stream_json_call(name)
