"""A tool's schema, taken apart into parameters that can be written in any order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.structured_output.json_schema import listed_values, referred_to

Schema = Mapping[str, Any]

_ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
COMBINERS = ("allOf", "anyOf", "oneOf")
_MOST_HOPS, _MOST_MEMBERS = 8, 256
# Larger counts of items or characters are slow, so only a strict tool is held to them.
MOST_REPEATS = 10_000
_MORE_THAN_ANY_REPLY_HOLDS = 100_000_000
# A reference is still there only if it could not be resolved.
_UNENFORCED = (
    *("$ref", "not", "if", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_SAYS_NOTHING = (("propertyNames", {"type": "string"}), ("uniqueItems", False))


@dataclass
class Values:
    """What a parameter can be: any value of `types`, or one of the listed `texts`.

    `strings` are the schemas by which "string" came to be among the types. If an `allOf` has
    `intersected` several schemas, these are the values that fit any one of them.
    """

    types: set[str] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)
    strings: list[Schema] = field(default_factory=list)
    intersected: bool = False


class Parameters:
    """`schemas` has the required ones first. `closed` if the tool takes these and nothing else,
    and otherwise `others` may describe the rest. With `inner`, they are those of a nested object.
    """

    def __init__(self, tool: Tool, inner: Schema | None = None) -> None:
        self._root = tool.schema
        own = self.resolved(inner or self._root)
        self.others = None if "patternProperties" in own else own.get("additionalProperties")
        listed, required = own.get("properties"), own.get("required")
        listed = listed if isinstance(listed, dict) else {}
        names = [n for n in required if isinstance(n, str)] if isinstance(required, list) else []
        self.required = len(set(names))
        self.schemas: dict[str, Schema] = {
            name: schema if isinstance(schema := listed.get(name), dict) else {}
            for name in (*names, *listed)
        }
        opened = own.get("additionalProperties") not in (None, False) or "patternProperties" in own
        self.closed = "properties" in own and not (opened or own.keys() & COMBINERS)

    def standalone(self, name: str) -> Schema:
        """Its schema, with as much of the tool's as it refers to."""
        places: dict[str, int] = {}
        targets: list[Schema] = []

        def moved(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(moved, node))
            if not isinstance(node, Mapping):
                return node
            copy = {key: moved(value) for key, value in node.items() if key != "$defs"}
            if (target := referred_to(node, self._root)) is not None:
                if (place := places.setdefault(node["$ref"], len(places))) == len(targets):
                    targets.append(target)
                copy["$ref"] = f"#/$defs/{place}"
            return copy

        schema = moved(self.schemas[name])
        definitions = {str(place): moved(each) for place, each in enumerate(targets)}  # it grows
        return {**schema, "$defs": definitions} if definitions else self.schemas[name]

    def values(self, name: str) -> Values:
        values, members = Values(), [self.schemas.get(name, {})]
        for member in members:  # it grows as combinations are opened
            schema = self.resolved(member)
            parts = next((schema[key] for key in COMBINERS if key in schema), None)
            if (listed := listed_values(schema)) is not None:
                values.texts += (each for each in listed if isinstance(each, str))
                values.types |= {type_of(each) for each in listed} - {"string"}
            elif kinds := types_named(schema):
                values.types |= {"number" if each == "integer" else each for each in kinds}
                values.strings += [schema] * ("string" in kinds)
            elif isinstance(parts, list) and len(members) < _MOST_MEMBERS:
                values.intersected |= "allOf" in schema and len(parts) > 1
                members += (part for part in parts if isinstance(part, dict))
            else:
                values.types |= _ALL_TYPES
                values.strings.append(schema)
        return values if values.types or values.texts else Values(set(_ALL_TYPES))

    def resolved(self, schema: Schema) -> Schema:
        for _ in range(_MOST_HOPS):
            if (target := referred_to(schema, self._root)) is None:
                break
            schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
        return schema


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def types_named(schema: Schema) -> list[str]:
    kind = schema.get("type") or []
    return list(dict.fromkeys(map(str, kind if isinstance(kind, list) else [kind])))


def count_bounds(
    tool: Tool, schema: Schema, what: str, limit: int = MOST_REPEATS
) -> tuple[int, int | None]:
    """Return the least and the most, where `what` is "Length" or "Items"."""
    least, most = (
        min(count, _MORE_THAN_ANY_REPLY_HOLDS)
        if type(count) is int and count >= 0 and (tool.strict or count <= limit)
        else None
        for count in (schema.get(f"min{what}"), schema.get(f"max{what}"))
    )
    if most in (None, _MORE_THAN_ANY_REPLY_HOLDS):
        return least or 0, None
    return least or 0, max(most or 0, least or 0)


def let_go_of_unenforced(tool: Tool, schema: Schema, typed: bool) -> None:
    """For a schema that a format writes as rules of its own, and not as JSON."""
    for key in _UNENFORCED:
        if key in schema and (key, schema[key]) not in _SAYS_NOTHING:
            tool.let_go(key)
    combiners = [key for key in COMBINERS if key in schema]
    if combiners and (typed or len(combiners) > 1):
        tool.let_go(f"{combiners[-1]} beside {'a type' if typed else combiners[0]}")
