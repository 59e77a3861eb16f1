"""Parses GLM's `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4.5 and 4.6 put a newline between the parts, and later models nothing.
"""

from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.parameters import ToolParameters
from outrider.frontend.chat.tool_parsers.sections import SectionToolParser
from outrider.frontend.chat.tool_parsers.tagged_values import TaggedValues, tagged_arguments_rule
from outrider.structured_output.source import literal
from outrider.text.control_tokens import CALL_CLOSE, CALL_OPEN, GLM_TAGS

_KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN, _VALUE_CLOSE = GLM_TAGS
_VALUES = TaggedValues(_VALUE_CLOSE, "", {"null": None})


class GlmToolParser(SectionToolParser):
    name = "GLM"
    opening, before_first, closing = CALL_OPEN, "", ""

    def __init__(self, gap: str) -> None:
        self.between, self.after_reasoning, self._gap = gap + CALL_OPEN, gap, gap
        self._key_open, self._value_open = gap + _KEY_OPEN, _KEY_CLOSE + gap + _VALUE_OPEN

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        _VALUES.add_rules(grammar)
        grammar.add("ANY_KEY", rf"{literal(self._key_open)} /[^<>\n]{{1,128}}/")
        grammar.add("any_parameter", f"ANY_KEY {literal(self._value_open)} text_value")
        super().add_rules(grammar, tools, parallel)

    def adapt_messages(self, messages: Messages) -> Messages:
        return with_objects_as_arguments(messages)

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        arguments = tagged_arguments_rule(grammar, tool, self._argument_rule)
        return f"{literal(tool.name)} {arguments} {literal(self._gap + CALL_CLOSE)}"

    def _argument_rule(
        self, grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str
    ) -> str:
        value = _VALUES.rule(grammar, tool, parameters, name)
        return f"{literal(self._key_open + name + self._value_open)} ({value})"

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        name = yield from scanner.read_until(f"{self._gap}<")
        if not (tool := next((each for each in tools if each.name == name), None)):
            return
        scanner.unread = f"<{scanner.unread}"
        scanner.begin_call(tool.name)
        parameters = ToolParameters(tool)
        yield from scanner.stream_tagged_arguments(
            (_KEY_OPEN, self._value_open),
            lambda key, write: _VALUES.stream(scanner, parameters.values(key), write),
            CALL_CLOSE,
        )
