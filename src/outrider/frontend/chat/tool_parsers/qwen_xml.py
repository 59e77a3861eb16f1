"""Parses `<function=name><parameter=key>value</parameter></function>`: Qwen3-Coder, Qwen3.5.

Strings are written unquoted, and other values as JSON or as Python's True, False and None.
"""

import contextlib
import json
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner, Sink
from outrider.frontend.chat.tool_parsers.bare_text import bare_text
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.frontend.chat.tool_parsers.parameters import (
    ParameterValues,
    ToolParameters,
    json_value_rule,
    non_json_parameters,
    type_of,
)
from outrider.structured_output.source import literal

_END = "</parameter>"
_CONSTANTS = {"True": True, "False": False, "None": None, "null": None}


class QwenXmlToolParser(HermesToolParser):
    name = "Qwen XML"

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        grammar.add("text_value[lazy]", f'ANY_TEXT "{_END}"')
        grammar.add("any_parameter", r'/<parameter=[^<>\n]{1,128}>\n/ text_value "\n"')
        super().add_rules(grammar, tools, parallel)

    def adapt_messages(self, messages: Messages) -> Messages:
        return with_objects_as_arguments(messages)

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        parameters = non_json_parameters(grammar, tool)
        items = [
            literal(f"<parameter={name}>\n") + f' ({_value(grammar, tool, parameters, name)}) "\\n"'
            for name in parameters.schemas
        ]
        listed = grammar.in_any_order(items, parameters.required, separator="")
        closed = parameters.closed or parameters.others is False
        others = "" if closed or items else "any_parameter*"
        if others and parameters.others not in (None, True, {}, {"type": "string"}):
            tool.refuse_if_strict("additionalProperties")
        return literal(f"<function={tool.name}>\n") + f' {listed} {others} "</function>"'

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        yield from scanner.accept("<function=")
        name = yield from scanner.read_until(">\n")
        if not (tool := next((each for each in tools if each.name == name), None)):
            return
        scanner.begin_call(tool.name)
        write, parameters, separator = scanner.sink("arguments"), ToolParameters(tool), ""
        write("{")
        while (yield from scanner.accept("<parameter=")):
            if (key := (yield from scanner.read_until(">\n"))) is None:
                return
            write(f"{separator}{literal(key)}: ")
            if not (yield from _stream_value(scanner, parameters.values(key), write)):
                return
            separator = ", "
        if (yield from scanner.accept("</function>")):
            write("}")
            scanner.last_call_complete = True


def _value(grammar: LarkBuilder, tool: Tool, parameters: ToolParameters, name: str) -> str:
    values = parameters.values(name)
    if values.intersected and (values.strings or values.texts):
        tool.refuse_if_strict("allOf with several schemas")
    strings = [bare_text(grammar, tool, schema, _END) for schema in values.strings]
    if "string" in values.types and not (strings and all(strings)):
        return "text_value"
    if strings and values.types - {"string", "null"}:  # As JSON, a string would gain quotes.
        tool.refuse_if_strict("the form of a string that may also be of another type")
        return "text_value"
    words = [word for word, value in _CONSTANTS.items() if type_of(value) in values.types]
    options = [literal(f"{word}\n{_END}") for word in (*values.texts, *words)]
    if values.types - {"string", "null"}:
        value = json_value_rule(grammar, tool, parameters.standalone(name))
        options.append(value + " " + literal(f"\n{_END}"))
    return " | ".join([*options, *filter(None, strings)])


def _stream_value(scanner: Scanner, values: ParameterValues, write: Sink) -> Parsing[bool]:
    """Stream a value as JSON, and return whether its end tag came.

    A value that could be a string or another type is held back until it is complete.
    """
    for word, constant in _CONSTANTS.items():
        meant = type_of(constant) in values.types and word not in values.texts
        if meant and (yield from scanner.accept(f"{word}\n{_END}", after_space=False)):
            write(json.dumps(constant))
            return True
    if not ("string" in values.types or values.texts):
        return (yield from scanner.stream_until(_END, write, trim=True, expected=True))
    if values.types <= {"string", "null"}:
        return (yield from _stream_string(scanner, write))
    if (text := (yield from scanner.read_until(_END))) is not None:
        write(_as_json(text.removesuffix("\n"), values))
    return text is not None


def _stream_string(scanner: Scanner, write: Sink) -> Parsing[bool]:
    held = ""

    def write_but_last_newline(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\n" if text.endswith("\n") else ""
        write(literal(text.removesuffix(held))[1:-1])

    write('"')
    whole = yield from scanner.stream_until(_END, write_but_last_newline, expected=True)
    write('"' * whole)
    return whole


def _as_json(text: str, values: ParameterValues) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        kind = type_of(value := json.loads(text))
        # Where only listed texts are allowed, JSON's own spelling of one is allowed too.
        is_json = "string" not in values.types if kind == "string" else kind in values.types
        if is_json and text not in values.texts:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return literal(text)
