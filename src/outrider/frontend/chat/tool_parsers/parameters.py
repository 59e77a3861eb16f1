"""Takes a tool's JSON schema apart into parameters, which a model may write in any order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.frontend.chat.conversation import Tool, schema_text
from outrider.frontend.chat.lark_builder import MAX_IN_ANY_ORDER, LarkBuilder
from outrider.structured_output.json_schema import listed_values, referred_to
from outrider.structured_output.source import Enclosure, Structure, literal

Schema = Mapping[str, Any]

_ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
COMBINERS = ("allOf", "anyOf", "oneOf")
_MAX_HOPS, _MAX_MEMBERS = 8, 256
# Larger counts of items or characters are slow, so only a strict tool is held to them.
# Beside a regex the limit is lower, since a count multiplies the regex's states.
_MAX_COUNT, _MAX_COUNT_WITH_REGEX = 10_000, 1000
_UNBOUNDED = 100_000_000
# Formats that are not JSON cannot enforce these. A $ref remains only if it could not be resolved.
_UNENFORCED = (
    *("$ref", "not", "if", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_VACUOUS = (("propertyNames", {"type": "string"}), ("uniqueItems", False))


@dataclass
class ParameterValues:
    """The values that a parameter can take: any of one of the `types`, or one of the `texts`.

    `strings` are the schemas that allow the type "string". If an `allOf` has `intersected` several
    schemas, the values are those that fit any one of them.
    """

    types: set[str] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)
    strings: list[Schema] = field(default_factory=list)
    intersected: bool = False


class ToolParameters:
    """The properties of a tool's arguments, or of the nested object that `inner` describes.

    `schemas` lists the `required` ones first. Unless `closed`, more are allowed, and fit `others`.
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
        """Return a parameter's schema, with copies of the definitions that it refers to."""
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
        # `targets` grows while it is read.
        definitions = {str(place): moved(each) for place, each in enumerate(targets)}
        return {**schema, "$defs": definitions} if definitions else self.schemas[name]

    def values(self, name: str) -> ParameterValues:
        values, members = ParameterValues(), [self.schemas.get(name, {})]
        for member in members:  # The list grows as combinations are opened.
            schema = self.resolved(member)
            parts = next((schema[key] for key in COMBINERS if key in schema), None)
            if (listed := listed_values(schema)) is not None:
                values.texts += (each for each in listed if isinstance(each, str))
                values.types |= {type_of(each) for each in listed} - {"string"}
            elif kinds := types_named(schema):
                values.types |= {"number" if each == "integer" else each for each in kinds}
                values.strings += [schema] * ("string" in kinds)
            elif isinstance(parts, list) and len(members) < _MAX_MEMBERS:
                values.intersected |= "allOf" in schema and len(parts) > 1
                members += (part for part in parts if isinstance(part, dict))
            else:
                values.types |= _ALL_TYPES
                values.strings.append(schema)
        return values if values.types or values.texts else ParameterValues(set(_ALL_TYPES))

    def resolved(self, schema: Schema) -> Schema:
        for _ in range(_MAX_HOPS):
            if (target := referred_to(schema, self._root)) is None:
                break
            schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
        return schema


def json_value_rule(grammar: LarkBuilder, tool: Tool, schema: Schema, fallback: str = "{}") -> str:
    """Return a rule for JSON that fits the schema, with a `fallback` unless the tool is strict."""
    text = schema_text(schema, "tools")
    return grammar.embed_for_tool(Structure("json_schema", text, None if tool.strict else fallback))


def json_arguments_rule(grammar: LarkBuilder, tool: Tool) -> str:
    """Return a rule for a tool's arguments as a JSON object.

    Only a strict tool keeps the schema's order, which costs the arguments a model thinks of late.
    """
    parameters, schema = ToolParameters(tool), tool.schema
    if tool.text_grammar:
        [name], enclosure = parameters.schemas, Enclosure(escaped=True, ending='"')
        text = grammar.embed_for_tool(tool.text_grammar._replace(enclosure=enclosure))
        return literal(f'{{{literal(name)}: "') + f' {text} "}}"'
    if parameters.closed and not tool.strict and len(parameters.schemas) <= MAX_IN_ANY_ORDER:
        pairs = []
        for name in parameters.schemas:
            value = json_value_rule(grammar, tool, parameters.standalone(name))
            pairs.append(f"{literal(literal(name) + ': ')} {value}")
        return f'"{{" {grammar.in_any_order(pairs, parameters.required, ", ")} "}}"'
    if parameters.closed and "properties" in schema:
        schema["additionalProperties"] = False
    return json_value_rule(grammar, tool, schema, '{"type":"object"}')


def non_json_parameters(grammar: LarkBuilder, tool: Tool) -> ToolParameters:
    """Return a tool's parameters for a format that is not JSON, checking them if it is strict."""
    parameters = ToolParameters(tool)
    refuse_unenforceable(tool, parameters.resolved(tool.schema), typed=True)
    # These formats read oneOf as anyOf. Compiling the schema, though no rule uses it, refuses it
    # if a value might fit two branches.
    if tool.strict and '"oneOf"' in (text := schema_text(tool.schema, "tools")):
        grammar.embed_for_tool(Structure("json_schema", text, may_narrow=False))
    return parameters


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def types_named(schema: Schema) -> list[str]:
    kind = schema.get("type") or []
    return list(dict.fromkeys(map(str, kind if isinstance(kind, list) else [kind])))


def count_bounds(
    tool: Tool, schema: Schema, what: str, with_regex: bool = False
) -> tuple[int, int | None]:
    """Return a schema's minimum and maximum count, where `what` is "Length" or "Items"."""
    limit = _MAX_COUNT_WITH_REGEX if with_regex else _MAX_COUNT
    least, most = (
        min(count, _UNBOUNDED)
        if type(count) is int and count >= 0 and (tool.strict or count <= limit)
        else None
        for count in (schema.get(f"min{what}"), schema.get(f"max{what}"))
    )
    if most in (None, _UNBOUNDED):
        return least or 0, None
    return least or 0, max(most or 0, least or 0)


def refuse_unenforceable(tool: Tool, schema: Schema, typed: bool) -> None:
    """Refuse a strict tool if this schema has keywords that only a JSON grammar can enforce."""
    for key in _UNENFORCED:
        if key in schema and (key, schema[key]) not in _VACUOUS:
            tool.refuse_if_strict(key)
    combiners = [key for key in COMBINERS if key in schema]
    if combiners and (typed or len(combiners) > 1):
        tool.refuse_if_strict(f"{combiners[-1]} beside {'a type' if typed else combiners[0]}")
