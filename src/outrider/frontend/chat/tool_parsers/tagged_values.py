"""The values of formats that put each argument between tags: strings bare, and others as JSON."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.scanner import Parsing, Scanner, Sink
from outrider.frontend.chat.tool_parsers.bare_text import bare_text
from outrider.frontend.chat.tool_parsers.parameters import (
    ParameterValues,
    ToolParameters,
    json_value_rule,
    non_json_parameters,
    type_of,
)
from outrider.structured_output.source import literal


@dataclass(frozen=True)
class TaggedValues:
    """Constrains and parses a value up to its `end_tag`, before which the format puts `padding`.

    `constants` are words that stand for a value where the schema allows its type.
    """

    end_tag: str
    padding: str
    constants: Mapping[str, bool | None]

    def add_rules(self, grammar: LarkBuilder) -> None:
        """Add the rule `text_value`, which is any text and the end tag."""
        grammar.add("text_value[lazy]", f"ANY_TEXT {literal(self.end_tag)}")

    def rule(self, grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str) -> str:
        """Return a rule for a value of any type, where nothing in the format says which it is."""
        values = parameters.values(name)
        strings = self.string_rules(grammar, tool, values)
        if "text_value" in strings:
            return "text_value"
        if values.strings and values.types - {"string", "null"}:  # As JSON, it would gain quotes.
            tool.refuse_if_strict("the form of a string that may also be of another type")
            return "text_value"
        words = [word for word, value in self.constants.items() if type_of(value) in values.types]
        options = [*map(self._ended, words), *strings]
        if values.types - {"string", "null"}:
            options.append(self.json_rule(grammar, tool, parameters, name))
        return " | ".join(options)

    def string_rules(self, grammar: LarkBuilder, tool: Tool, values: ParameterValues) -> list[str]:
        if values.intersected and (values.strings or values.texts):
            tool.refuse_if_strict("allOf with several schemas")
        rules = [bare_text(grammar, tool, s, self.end_tag, self.padding) for s in values.strings]
        if "string" in values.types and not (rules and all(rules)):
            return ["text_value"]
        return [*map(self._ended, values.texts), *filter(None, rules)]

    def json_rule(
        self, grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str
    ) -> str:
        return f"{json_value_rule(grammar, tool, parameters.standalone(name))} {self._ended('')}"

    def stream(self, scanner: Scanner, values: ParameterValues, write: Sink) -> Parsing[bool]:
        """Stream a value as JSON, and return whether its end tag came.

        A value that could be a string or another type is held back until it is complete.
        """
        for word, constant in self.constants.items():
            meant = type_of(constant) in values.types and word not in values.texts
            spelled = word + self.padding + self.end_tag
            if meant and (yield from scanner.accept(spelled, after_space=False)):
                write(json.dumps(constant))
                return True
        if not ("string" in values.types or values.texts):
            return (yield from self.stream_json(scanner, write))
        if values.types <= {"string", "null"}:
            return (yield from self.stream_string(scanner, write))
        if (text := (yield from scanner.read_until(self.end_tag))) is not None:
            write(_as_json(text.removesuffix(self.padding), values))
        return text is not None

    def stream_json(self, scanner: Scanner, write: Sink) -> Parsing[bool]:
        return (yield from scanner.stream_until(self.end_tag, write, trim=True, expected=True))

    def stream_string(self, scanner: Scanner, write: Sink) -> Parsing[bool]:
        held = ""

        def write_unpadded(text: str) -> None:
            nonlocal held
            text = held + text
            held = self.padding if text.endswith(self.padding) else ""
            write(literal(text.removesuffix(held))[1:-1])

        write('"')
        whole = yield from scanner.stream_until(self.end_tag, write_unpadded, expected=True)
        write('"' * whole)
        return whole

    def _ended(self, text: str) -> str:
        return literal(text + self.padding + self.end_tag)


def tagged_arguments_rule(
    grammar: LarkBuilder,
    tool: Tool,
    argument_rule: Callable[[LarkBuilder, Tool, ToolParameters, str], str],
) -> str:
    """Return a rule for a call's arguments, in any order.

    A tool that lists no parameters may take any, as plain text: the format's rule `any_parameter`.
    """
    parameters = non_json_parameters(grammar, tool)
    items = [argument_rule(grammar, tool, parameters, name) for name in parameters.schemas]
    listed = grammar.in_any_order(items, parameters.required, separator="")
    if parameters.closed or parameters.others is False or items:
        return listed
    if parameters.others not in (None, True, {}, {"type": "string"}):
        tool.refuse_if_strict("additionalProperties")
    return f"{listed} any_parameter*"


def _as_json(text: str, values: ParameterValues) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        kind = type_of(value := json.loads(text))
        # Where only listed texts are allowed, JSON's own spelling of one is allowed too.
        is_json = "string" not in values.types if kind == "string" else kind in values.types
        if is_json and text not in values.texts:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return literal(text)
