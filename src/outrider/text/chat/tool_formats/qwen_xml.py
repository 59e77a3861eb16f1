"""`<function=name><parameter=key>value</parameter></function>`: Qwen3-Coder and Qwen3.5.

Text stands there as it is, and other values as JSON.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.text.chat.conversation import Tool
from outrider.text.chat.scanner import Reading, Scanner
from outrider.text.chat.tool_formats.base import Rules, TaggedFormat, literal

_VALUE_END = "\n</parameter>\n"


class QwenXml(TaggedFormat):
    name = "Qwen XML"

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("text_value[lazy]", f"ANY_TEXT {literal(_VALUE_END)}")
        super().define(rules, tools, parallel)

    def _body(self, rules: Rules, tool: Tool) -> str:
        required = tool.schema.get("required")
        terms = [literal(f"<function={tool.name}>\n")]
        for key, schema in _properties(tool).items():
            optional = "" if isinstance(required, list) and key in required else "?"
            opening = literal(f"<parameter={key}>\n")
            terms.append(f"({opening} {_value(rules, tool, schema)}){optional}")
        return " ".join([*terms, '"</function>"'])

    def _read_body(self, scanner: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from scanner.takes("<function=")
        name = yield from scanner.word_until(">\n")
        if name is None or name not in tools:
            return
        scanner.begin_call(name)
        write, properties, separator = scanner.sink("arguments"), _properties(tools[name]), ""
        write("{")
        while (yield from scanner.takes("<parameter=")):
            if (key := (yield from scanner.word_until(">\n"))) not in properties:
                return
            quote = '"' if _is_text(properties[key]) else ""
            write(f"{separator}{literal(key)}: {quote}")
            sink = (lambda text: write(literal(text)[1:-1])) if quote else write
            if not (yield from scanner.until(_VALUE_END, sink, due=True)):
                return
            write(quote)
            separator = ", "
        if (yield from scanner.takes("</function>")):
            write("}")
            scanner.in_call = False


def _properties(tool: Tool) -> dict[str, dict[str, Any]]:
    listed = tool.schema.get("properties", {})
    return {key: schema if isinstance(schema, dict) else {} for key, schema in listed.items()}


def _value(rules: Rules, tool: Tool, schema: dict[str, Any]) -> str:
    if not _is_text(schema):
        shared = {key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema}
        return f"{rules.value(shared | schema, tool, '{}')} {literal(_VALUE_END)}"
    choices = schema.get("enum")
    if isinstance(choices, list) and (texts := [c for c in choices if isinstance(c, str)]):
        return f"({' | '.join(literal(text + _VALUE_END) for text in texts)})"
    return "text_value"


def _is_text(schema: dict[str, Any]) -> bool:
    members = schema.get("anyOf")
    options = [schema, *(members if isinstance(members, list) else ())]
    types = [option.get("type") for option in options if isinstance(option, dict)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in types)
