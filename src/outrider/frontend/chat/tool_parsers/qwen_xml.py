"""Parses `<function=name><parameter=key>value</parameter></function>`: Qwen3-Coder, Qwen3.5.

Strings are written unquoted, and other values as JSON or as Python's True, False and None.
"""

from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.frontend.chat.tool_parsers.parameters import ToolParameters
from outrider.frontend.chat.tool_parsers.tagged_values import TaggedValues, tagged_arguments_rule
from outrider.structured_output.source import literal

_CONSTANTS = {"True": True, "False": False, "None": None, "null": None}
_VALUES = TaggedValues("</parameter>", "\n", _CONSTANTS)


class QwenXmlToolParser(HermesToolParser):
    name = "Qwen XML"

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        _VALUES.add_rules(grammar)
        grammar.add("any_parameter", r'/<parameter=[^<>\n]{1,128}>\n/ text_value "\n"')
        super().add_rules(grammar, tools, parallel)

    def adapt_messages(self, messages: Messages) -> Messages:
        return with_objects_as_arguments(messages)

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        arguments = tagged_arguments_rule(grammar, tool, self._argument_rule)
        return literal(f"<function={tool.name}>\n") + f' {arguments} "</function>"'

    def _argument_rule(
        self, grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str
    ) -> str:
        value = _VALUES.rule(grammar, tool, parameters, name)
        return literal(f"<parameter={name}>\n") + f' ({value}) "\\n"'

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        yield from scanner.accept("<function=")
        name = yield from scanner.read_until(">\n")
        if not (tool := next((each for each in tools if each.name == name), None)):
            return
        scanner.begin_call(tool.name)
        parameters = ToolParameters(tool)
        yield from scanner.stream_tagged_arguments(
            ("<parameter=", ">\n"),
            lambda key, write: _VALUES.stream(scanner, parameters.values(key), write),
            "</function>",
        )
