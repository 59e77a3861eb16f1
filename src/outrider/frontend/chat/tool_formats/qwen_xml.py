"""`<function=name><parameter=key>value</parameter></function>`: Qwen3-Coder and Qwen3.5.

Text stands there as it is, and other values as JSON, or as Python spells its three constants.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner, Sink
from outrider.frontend.chat.tool_formats.bare_text import bare_text
from outrider.frontend.chat.tool_formats.base import TaggedFormat
from outrider.frontend.chat.tool_formats.parameters import (
    Parameters,
    Values,
    let_go_of_unenforced,
    type_of,
)
from outrider.structured_output.source import literal

_END = "</parameter>"
_CONSTANTS = {"True": True, "False": False, "None": None, "null": None}


class QwenXml(TaggedFormat):
    name = "Qwen XML"

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("text_value[lazy]", f'ANY_TEXT "{_END}"')
        rules.add("any_parameter", r'/<parameter=[^<>\n]{1,128}>\n/ text_value "\n"')
        super().define(rules, tools, parallel)

    def history(self, messages: Messages) -> Messages:
        return with_objects_as_arguments(messages)

    def _body(self, rules: Rules, tool: Tool) -> str:
        parameters = Parameters(tool)
        let_go_of_unenforced(tool, parameters.resolved(tool.schema), typed=True)
        rules.check_one_of(tool)
        items = [
            literal(f"<parameter={name}>\n") + f' ({_value(rules, tool, parameters, name)}) "\\n"'
            for name in parameters.schemas
        ]
        listed = rules.in_any_order(items, parameters.required, separator="")
        others = (
            "" if parameters.closed or parameters.others is False or items else "any_parameter*"
        )
        if others and parameters.others not in (None, True, {}, {"type": "string"}):
            tool.let_go("additionalProperties")
        return literal(f"<function={tool.name}>\n") + f' {listed} {others} "</function>"'

    def _read_body(self, scanner: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from scanner.takes("<function=")
        name = yield from scanner.word_until(">\n")
        if name is None or name not in tools:
            return
        scanner.begin_call(name)
        write, parameters, separator = scanner.sink("arguments"), Parameters(tools[name]), ""
        write("{")
        while (yield from scanner.takes("<parameter=")):
            if (key := (yield from scanner.word_until(">\n"))) is None:
                return
            write(f"{separator}{literal(key)}: ")
            if not (yield from _read_value(scanner, parameters.values(key), write)):
                return
            separator = ", "
        if (yield from scanner.takes("</function>")):
            write("}")
            scanner.ends_in_whole_call = True


def _value(rules: Rules, tool: Tool, parameters: Parameters, name: str) -> str:
    values = parameters.values(name)
    if values.intersected and (values.strings or values.texts):
        tool.let_go("allOf with several schemas")
    strings = [bare_text(rules, tool, schema, _END) for schema in values.strings]
    if "string" in values.types and not (strings and all(strings)):
        return "text_value"
    if strings and values.types - {"string", "null"}:  # as JSON, a string would gain its quotes
        tool.let_go("the form of a string that may also be of another type")
        return "text_value"
    words = [word for word, value in _CONSTANTS.items() if type_of(value) in values.types]
    options = [literal(f"{word}\n{_END}") for word in (*values.texts, *words)]
    if values.types - {"string", "null"}:
        ending = literal(f"\n{_END}")
        options.append(f"{rules.value(parameters.standalone(name), tool, '{}')} {ending}")
    return " | ".join([*options, *filter(None, strings)])


def _read_value(scanner: Scanner, values: Values, write: Sink) -> Reading[bool]:
    """It is passed on as it comes, unless only its end can tell whether it is text."""
    for word, constant in _CONSTANTS.items():
        meant = type_of(constant) in values.types and word not in values.texts
        if meant and (yield from scanner.takes(f"{word}\n{_END}", after_space=False)):
            write(json.dumps(constant))
            return True
    if not ("string" in values.types or values.texts):
        return (yield from scanner.until(_END, write, trim=True, due=True))
    if values.types <= {"string", "null"}:
        return (yield from _read_text(scanner, write))
    if (text := (yield from scanner.word_until(_END))) is not None:
        write(_as_json(text.removesuffix("\n"), values))
    return text is not None


def _read_text(scanner: Scanner, write: Sink) -> Reading[bool]:
    held = ""

    def write_but_last_newline(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\n" if text.endswith("\n") else ""
        write(literal(text.removesuffix(held))[1:-1])

    write('"')
    whole = yield from scanner.until(_END, write_but_last_newline, due=True)
    write('"' * whole)
    return whole


def _as_json(text: str, values: Values) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        kind = type_of(value := json.loads(text))
        # Where only listed texts are allowed, JSON's own spelling of one is allowed too.
        is_json = "string" not in values.types if kind == "string" else kind in values.types
        if is_json and text not in values.texts:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return literal(text)
