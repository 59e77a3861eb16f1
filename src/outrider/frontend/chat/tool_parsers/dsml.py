"""Parses DSML, the XML of DeepSeek-V3.2 and later. Each value says whether it is a string."""

from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner, Sink
from outrider.frontend.chat.tool_parsers.parameters import ToolParameters
from outrider.frontend.chat.tool_parsers.sections import SectionToolParser
from outrider.frontend.chat.tool_parsers.tagged_values import TaggedValues, tagged_arguments_rule
from outrider.structured_output.source import literal

_AFTER_KEY, _STRING, _JSON = '" string="', 'true">', 'false">'


class DsmlToolParser(SectionToolParser):
    """The models differ in the `prefix` of their tags, and in the name of the `section`'s."""

    name = "DSML"
    after_reasoning = "\n\n"

    def __init__(self, prefix: str, section: str) -> None:
        self.opening, self.closing = f"<{prefix}{section}>", f"\n</{prefix}{section}>"
        self.before_first = self.between = f'\n<{prefix}invoke name="'
        self._before_key, self._end = f'<{prefix}parameter name="', f"</{prefix}invoke>"
        self._values = TaggedValues(f"</{prefix}parameter>", "", {})

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        self._values.add_rules(grammar)
        grammar.add("ANY_KEY", rf'{literal(self._before_key)} /[^"<>\n]{{1,128}}/')
        grammar.add("any_parameter", f'ANY_KEY {literal(_AFTER_KEY + _STRING)} text_value "\\n"')
        super().add_rules(grammar, tools, parallel)

    def adapt_messages(self, messages: Messages) -> Messages:
        return with_objects_as_arguments(messages)

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        arguments = tagged_arguments_rule(grammar, tool, self._argument_rule)
        # From V4 on, a call without arguments has an empty line.
        return literal(f'{tool.name}">\n') + f' {arguments} "\\n"? {literal(self._end)}'

    def _argument_rule(
        self, grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str
    ) -> str:
        values, forms = parameters.values(name), []
        if strings := self._values.string_rules(grammar, tool, values):
            forms.append(f"{literal(_STRING)} ({' | '.join(strings)})")
        if values.types - {"string"}:
            forms.append(
                f"{literal(_JSON)} {self._values.json_rule(grammar, tool, parameters, name)}"
            )
        return f'{literal(self._before_key + name + _AFTER_KEY)} ({" | ".join(forms)}) "\\n"'

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        def stream_value(_key: str, write: Sink) -> Parsing[bool]:
            if (kind := (yield from scanner.read_until('">'))) is None:
                return False
            stream = self._values.stream_string if kind == "true" else self._values.stream_json
            return (yield from stream(scanner, write))

        if name := (yield from scanner.read_until('">\n')):
            scanner.begin_call(name)
            around_key = self._before_key, _AFTER_KEY
            yield from scanner.stream_tagged_arguments(around_key, stream_value, self._end)
