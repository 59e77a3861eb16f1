"""Builds the Lark grammar of a reply, to which a framing and a tool format each add their rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Tool, schema_text
from outrider.frontend.chat.tool_formats.parameters import Parameters
from outrider.structured_output.source import MAX_GRAMMAR_BYTES, Structure, literal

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
        """The name by which rules can refer to a grammar that is compiled by itself."""
        return "@" + self.parts.setdefault(structure, f"part{len(self.parts)}")

    def embed_for_tool(self, structure: Structure) -> str:
        self._schema_bytes += len(structure.source)
        _require_small(self._schema_bytes)
        return self.embed(structure)

    def value(self, schema: Mapping[str, Any], tool: Tool, fallback: str) -> str:
        """JSON that fits the schema, or else the schema `fallback`, unless the tool is strict."""
        text = schema_text(schema, "tools")
        return self.embed_for_tool(
            Structure("json_schema", text, None if tool.strict else fallback)
        )

    def check_one_of(self, tool: Tool) -> None:
        """For a format that reads `oneOf` as `anyOf`. Compiling a strict tool's schema, though no
        rule uses it, refuses it if a value might fit two branches.
        """
        if tool.strict and '"oneOf"' in (text := schema_text(tool.schema, "tools")):
            self.embed_for_tool(Structure("json_schema", text, may_narrow=False))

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
