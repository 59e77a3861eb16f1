"""Writes a tool's JSON schema as grammar rules in Gemma 4's syntax, which llguidance lacks."""

import json
import re
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import MAX_IN_ANY_ORDER, LarkBuilder
from outrider.frontend.chat.tool_parsers.bare_text import bare_text
from outrider.frontend.chat.tool_parsers.parameters import (
    COMBINERS,
    Schema,
    ToolParameters,
    count_bounds,
    json_value_rule,
    non_json_parameters,
    refuse_unenforceable,
    types_named,
)
from outrider.structured_output.json_schema import listed_values
from outrider.structured_output.source import literal

_BARE_KEY = r"[^\s:,{}\[\]][^\n:,{}\[\]]*"
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": _OF_NUMBERS,
}


def add_any_value_rules(grammar: LarkBuilder, quote: str) -> None:
    grammar.add("quote", quote)
    grammar.add("any_text", "quote ANY_TEXT quote")
    grammar.add("BARE_KEY", f"/{_BARE_KEY}:/")
    grammar.add("any_pair", '(BARE_KEY | any_text ":") any_value')
    grammar.add(
        "any_value",
        "any_text",
        r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
        '"true" | "false" | "null"',
        '"[" (any_value ("," any_value)*)? "]"',
        '"{" (any_pair ("," any_pair)*)? "}"',
    )


class Gemma4ValueRules:
    """Gives each subschema of a tool one named rule, so that references may be recursive."""

    def __init__(self, grammar: LarkBuilder, tool: Tool, number: int) -> None:
        self._grammar, self._tool, self._prefix = grammar, tool, f"tool{number}_"
        self._root = non_json_parameters(grammar, tool)
        self._names: dict[int | str, str] = {}
        self._named: list[tuple[str, Schema]] = []

    def arguments(self) -> str:
        arguments = self._object(self._root)
        for name, schema in self._named:  # The list grows as rules refer to more schemas.
            self._grammar.add(name, *self._alternatives(schema) or ["any_value"])
        return arguments

    def _rule(self, schema: object) -> str:
        if not (isinstance(schema, dict) and schema):
            return "any_value"
        # References share a rule only if what stands beside them is the same too.
        key = json.dumps(schema) if "$ref" in schema else id(schema)
        if key not in self._names:
            self._names[key] = f"{self._prefix}{len(self._names)}"
            self._named.append((self._names[key], schema))
        return self._names[key]

    def _alternatives(self, schema: Schema) -> list[str]:
        schema = self._root.resolved(schema)
        if (listed := listed_values(schema)) is not None:
            return list(map(_constant, listed))
        kinds = types_named(schema) or _types_implied(schema)
        refuse_unenforceable(self._tool, schema, typed=bool(kinds))
        if kinds:
            return [self._typed(kind, schema) for kind in kinds]
        parts = next((schema[key] for key in COMBINERS if key in schema), None)
        if not isinstance(parts, list):
            return []
        if "allOf" in schema and len(parts) > 1:
            self._tool.refuse_if_strict("allOf with several schemas")
            return []
        return list(map(self._rule, parts))

    def _typed(self, kind: str, schema: Schema) -> str:
        match kind:
            case "string":
                text = bare_text(self._grammar, self._tool, schema)
                return f"quote {text} quote" if text else "any_text"
            case "number" | "integer":
                number = {"type": kind} | {key: schema[key] for key in _OF_NUMBERS if key in schema}
                return json_value_rule(self._grammar, self._tool, number, '{"type":"number"}')
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
            case "array":
                return self._array(schema)
            case "object":
                return self._object(ToolParameters(self._tool, schema))
        return "any_value"

    def _array(self, schema: Schema) -> str:
        least, most = count_bounds(self._tool, schema, "Items")
        first = listed if isinstance(listed := schema.get("prefixItems"), list) else []
        later = schema.get("items")
        if later is False:
            most = len(first) if most is None else min(most, len(first))
        if most == 0:
            return '"[" "]"'
        head, *others = [self._rule(each) for each in first[:most] or [later]]
        named, rest = 1 + len(others), ""
        if most is None or most > named:
            times = f"{{{max(least - named, 0)},{'' if most is None else most - named}}}"
            rest = f'("," {self._rule(later)}){times}'
        for index, item in reversed(list(enumerate(others, start=1))):
            optional = "?" * (index >= least)
            rest = self._grammar.add_numbered("items", f'("," {item} {rest}){optional}')
        return f'"[" ({head} {rest}){"" if least else "?"} "]"'

    def _object(self, parameters: ToolParameters) -> str:
        pairs = [f"{_key(name)} {self._rule(own)}" for name, own in parameters.schemas.items()]
        other = "" if parameters.closed or parameters.others is False else self._other(parameters)
        others = f'("," {other})*' if other else ""
        ways = [f"{self._some_of(pairs, parameters.required)} {others}"] if pairs else []
        if other and not parameters.required:
            ways.append(f"{other} {others}")
        members = f"({' | '.join(ways)}){'' if parameters.required else '?'}" if ways else ""
        return f'"{{" {members} "}}"'

    def _other(self, parameters: ToolParameters) -> str:
        """Return a rule for a key and its value, where the key is not a listed property."""
        key = '(BARE_KEY | any_text ":")'
        if parameters.schemas:
            listed = " | ".join(literal(f"{name}:") for name in parameters.schemas)
            key = self._grammar.add_numbered("OTHER_KEY", f"BARE_KEY & ~({listed})")
        return f"{key} {self._rule(parameters.others)}"

    def _some_of(self, pairs: list[str], required: int) -> str:
        """Return a rule for one or more of the pairs, which include the first `required`."""
        if len(pairs) <= MAX_IN_ANY_ORDER:
            return self._grammar.in_any_order(pairs, required, ",").removesuffix("?")
        ways, rest = [], ""
        for index, pair in reversed(list(enumerate(pairs))):
            if not (required and index):
                ways.append(f"{pair} {rest}")
            optional = "?" * (index >= required)
            rest = self._grammar.add_numbered("from", f'("," {pair}){optional} {rest}')
        return f"({' | '.join(ways)})"


def _types_implied(schema: Schema) -> list[str]:
    """Infer the types of a schema that has no `type` from its other keywords."""
    if "properties" not in schema and schema.keys() & COMBINERS:
        return []
    return [kind for kind, own in _KEYWORDS_BY_TYPE.items() if schema.keys() & own]


def _key(name: str) -> str:
    return literal(f"{name}:") if re.fullmatch(_BARE_KEY, name) else f'{_constant(name)} ":"'


def _constant(value: Any) -> str:
    if isinstance(value, str):
        return f"quote {literal(value) if value else ''} quote"
    if isinstance(value, list):
        return '"[" ' + ' "," '.join(map(_constant, value)) + ' "]"'
    if isinstance(value, dict):
        pairs = (f"{_key(name)} {_constant(own)}" for name, own in value.items())
        return '"{" ' + ' "," '.join(pairs) + ' "}"'
    return literal(json.dumps(value))
