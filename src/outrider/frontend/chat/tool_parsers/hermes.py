"""Parses `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Hermes, Qwen2.5, Qwen3."""

from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.parameters import json_arguments_rule
from outrider.structured_output.source import literal
from outrider.text.control_tokens import CALL_CLOSE, CALL_OPEN

_BEFORE_NAME, _AFTER_NAME = '{"name": "', '", "arguments": '


class HermesToolParser(ToolParser):
    """Handles the tags, and the call between them, in methods that other formats reuse."""

    name = "Hermes"

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        grammar.add("body", *(self._call_rule(grammar, tool) for tool in tools))
        grammar.add("call", f'"\\n" body "\\n{CALL_CLOSE}"')
        grammar.add("GAP", r"/\n{1,2}/")
        more = f'(GAP? "{CALL_OPEN}" call)* GAP?' if parallel else ""
        # Being lazy, the tag shuts out a formatted answer that could have gone on from it.
        grammar.add("first_tag[lazy]", f'"{CALL_OPEN}"')
        grammar.add("calls", f"first_tag call {more}")
        grammar.add("text_and_tag[lazy]", f'ANY_TEXT "{CALL_OPEN}"')
        grammar.add("text_or_calls", "ANY_TEXT", f"text_and_tag call {more}")

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        if after_text:
            opened = yield from scanner.stream_until(CALL_OPEN, scanner.sink("text"), trim=True)
        else:
            opened = yield from scanner.accept(CALL_OPEN, after_space=False)
        while opened:
            yield from self._parse_call(scanner, tools)
            opened = (yield from scanner.read_until(CALL_OPEN)) is not None

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        head = literal(_BEFORE_NAME + tool.name + _AFTER_NAME)
        return f'{head} {json_arguments_rule(grammar, tool)} "}}"'

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        yield from scanner.accept(_BEFORE_NAME)
        if name := (yield from scanner.read_until(_AFTER_NAME)):
            yield from scanner.stream_json_call(name)
