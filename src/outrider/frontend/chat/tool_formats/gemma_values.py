"""A tool's JSON schema as a grammar in Gemma 4's syntax, which llguidance cannot make itself."""

import json
import re
from collections.abc import Iterator
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.rules import MOST_IN_ANY_ORDER, Rules
from outrider.frontend.chat.tool_formats.bare_text import bare_text
from outrider.frontend.chat.tool_formats.parameters import (
    COMBINERS,
    Parameters,
    Schema,
    count_bounds,
    let_go_of_unenforced,
    types_named,
)
from outrider.structured_output.json_schema import listed_values
from outrider.structured_output.source import literal

_BARE_KEY = r"[^\s:,{}\[\]][^\n:,{}\[\]]*"
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_STRINGS = ("pattern", "minLength", "maxLength")
_OF_ARRAYS = ("items", "prefixItems", "minItems", "maxItems")
_OF_OBJECTS = ("properties", "required", "additionalProperties")


def define_any_value(rules: Rules, quote: str) -> None:
    rules.add("quote", quote)
    rules.add("any_text", "quote ANY_TEXT quote")
    rules.add("BARE_KEY", f"/{_BARE_KEY}:/")
    rules.add("any_pair", '(BARE_KEY | any_text ":") any_value')
    rules.add(
        "any_value",
        "any_text",
        r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
        '"true" | "false" | "null"',
        '"[" (any_value ("," any_value)*)? "]"',
        '"{" (any_pair ("," any_pair)*)? "}"',
    )


class ValueRules:
    """Each schema within the tool's gets one rule, so that references may go round in circles."""

    def __init__(self, rules: Rules, tool: Tool, number: int) -> None:
        self._rules, self._tool, self._prefix = rules, tool, f"tool{number}_"
        self._root = Parameters(tool)
        self._names: dict[int | str, str] = {}
        self._named: list[tuple[str, Schema]] = []

    def arguments(self) -> str:
        let_go_of_unenforced(self._tool, self._root.resolved(self._tool.schema), typed=True)
        self._rules.check_one_of(self._tool)
        arguments = self._object(self._root)
        for name, schema in self._named:  # it grows
            self._rules.add(name, *self._alternatives(self._root.resolved(schema)) or ["any_value"])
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
        if (listed := listed_values(schema)) is not None:
            return list(map(_constant, listed))
        kinds = types_named(schema) or _types_implied(schema)
        let_go_of_unenforced(self._tool, schema, typed=bool(kinds))
        if kinds:
            return [self._typed(kind, schema) for kind in kinds]
        parts = next((schema[key] for key in COMBINERS if key in schema), None)
        if not isinstance(parts, list):
            return []
        if "allOf" in schema and len(parts) > 1:
            self._tool.let_go("allOf with several schemas")
            return []
        return list(map(self._rule, parts))

    def _typed(self, kind: str, schema: Schema) -> str:
        match kind:
            case "string":
                text = bare_text(self._rules, self._tool, schema)
                return f"quote {text} quote" if text else "any_text"
            case "number" | "integer":
                bounds = {key: schema[key] for key in _OF_NUMBERS if key in schema}
                return self._rules.value({"type": kind} | bounds, self._tool, '{"type":"number"}')
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
            case "array":
                return self._array(schema)
            case "object":
                return self._object(Parameters(self._tool, schema))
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
            name = f"items{len(self._rules.lines)}"
            self._rules.add(name, f'("," {item} {rest}){"?" * (index >= least)}')
            rest = name
        return f'"[" ({head} {rest}){"" if least else "?"} "]"'

    def _object(self, parameters: Parameters) -> str:
        pairs = [f"{_key(name)} {self._rule(own)}" for name, own in parameters.schemas.items()]
        other = "" if parameters.closed or parameters.others is False else self._other(parameters)
        others = f'("," {other})*' if other else ""
        ways = [f"{self._some_of(pairs, parameters.required)} {others}"] if pairs else []
        if other and not parameters.required:
            ways.append(f"{other} {others}")
        members = f"({' | '.join(ways)}){'' if parameters.required else '?'}" if ways else ""
        return f'"{{" {members} "}}"'

    def _other(self, parameters: Parameters) -> str:
        """A pair whose key is none of those listed."""
        key = '(BARE_KEY | any_text ":")'
        if parameters.schemas:
            key = f"OTHER_KEY{len(self._rules.lines)}"
            listed = " | ".join(literal(f"{name}:") for name in parameters.schemas)
            self._rules.add(key, f"BARE_KEY & ~({listed})")
        return f"{key} {self._rule(parameters.others)}"

    def _some_of(self, pairs: list[str], required: int) -> str:
        """At least one, and the first `required`. Too many of them keep their order."""
        if len(pairs) <= MOST_IN_ANY_ORDER:
            return self._rules.in_any_order(pairs, required, ",").removesuffix("?")
        return f"({' | '.join(self._in_order(pairs, required))})"

    def _in_order(self, pairs: list[str], required: int) -> Iterator[str]:
        rest = ""
        for index, pair in reversed(list(enumerate(pairs))):
            if not (required and index):
                yield f"{pair} {rest}"
            name = f"from{len(self._rules.lines)}"
            self._rules.add(name, f'("," {pair}){"?" * (index >= required)} {rest}')
            rest = name


def _types_implied(schema: Schema) -> list[str]:
    """By the keywords of a schema that names none."""
    if "properties" not in schema and schema.keys() & COMBINERS:
        return []
    keywords = {
        "object": _OF_OBJECTS,
        "array": _OF_ARRAYS,
        "string": _OF_STRINGS,
        "number": _OF_NUMBERS,
    }
    return [kind for kind, own in keywords.items() if schema.keys() & own]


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
