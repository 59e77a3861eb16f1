"""Makes sure that a value which fits one branch of a `oneOf` fits no other.

A grammar can only say `anyOf`, and that means the same once the branches exclude each other.
"""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from outrider.structured_output.json_schema import ANNOTATIONS, listed_values, referred_to

Schema = dict[str, Any]
# Restricts a branch by one more schema.
Narrow = Callable[[Any, Schema], Schema]

# Branches are told apart by what lies within this many levels of properties, items and references.
_DEPTH = 6
_LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")


def with_exclusive_branches(node: Schema, root: Schema, narrow: Narrow | None) -> Schema:
    """Return the schema with branches that exclude each other, or raise a ValueError.

    With `narrow`, objects that overlap must have the property that tells them apart, or else they
    lose the properties that only other branches require. Arrays may have to hold an item.
    """
    branches = node.get("oneOf")
    if not isinstance(branches, list) or len(branches) < 2:
        return node
    shared: Schema = {key: node[key] for key in ("type", "required") if key in node}
    outlines = [_outline(branch, root, _DEPTH) for branch in branches]
    tags = _tags(outlines, shared)
    tagged = any(all(tag in _names(each, "required") for each in outlines) for tag in tags)
    if tagged or _are_disjoint_enums(outlines):
        return node
    if tags and narrow:
        return node | {"oneOf": [narrow(branch, {"required": tags[:1]}) for branch in branches]}
    if _exclude_others(outlines, outlines, shared):
        return node
    required = dict.fromkeys(name for outline in outlines for name in _names(outline, "required"))
    bans: list[Schema] = []
    for outline in outlines:
        own = {*_names(outline, "required"), *_names(outline, "properties")}
        bans.append({"properties": {name: False for name in required if name not in own}})
    for limits in (bans, [{"minItems": 1}] * len(branches)):
        narrowed = [{"allOf": both} for both in zip(outlines, limits, strict=True)]
        if narrow and _exclude_others(narrowed, outlines, shared):
            return node | {"oneOf": list(map(narrow, branches, limits))}
    raise ValueError("a value might fit two branches of a oneOf: use anyOf, or make them differ")


def _outline(schema: Any, root: Schema, depth: int) -> Any:
    """Return a schema without references that allows at least as much."""
    if not isinstance(schema, dict):
        return schema
    if not depth:
        return {}
    outline = {key: value for key, value in schema.items() if key not in ("$ref", "$defs")}
    for key, value in outline.items():
        if key in _LISTS_OF_SCHEMAS and isinstance(value, list):
            outline[key] = [_outline(each, root, depth - 1) for each in value]
        elif key in ("properties", "patternProperties") and isinstance(value, dict):
            # Halving the depth keeps the outline of a recursive schema small.
            outline[key] = {name: _outline(each, root, depth // 2) for name, each in value.items()}
        elif key in ("items", "additionalProperties"):
            outline[key] = _outline(value, root, depth // 2)
    if (target := referred_to(schema, root)) is None:
        return outline
    referred = _outline(target, root, depth - 1)
    return referred if outline.keys() <= ANNOTATIONS else {"allOf": [referred, outline]}


def _names(outline: Any, keyword: str) -> list[str]:
    if not isinstance(outline, dict):
        return []
    own, parts = outline.get(keyword), outline.get("allOf")
    names = [name for name in own if isinstance(name, str)] if isinstance(own, list | dict) else []
    parts = parts if isinstance(parts, list) else []
    return names + [name for part in parts for name in _names(part, keyword)]


def _tags(outlines: list[Any], shared: Schema) -> list[str]:
    """Return the properties for which each branch, an object, lists values of its own."""
    listed = []
    for outline in outlines:
        is_object = isinstance(outline, dict) and (shared | outline).get("type") == "object"
        if not (is_object and isinstance(properties := outline.get("properties"), dict)):
            return []
        listed.append(properties)
    return [name for name in listed[0] if _are_disjoint_enums([each.get(name) for each in listed])]


def _are_disjoint_enums(schemas: list[Any]) -> bool:
    """Return whether the schemas are disjoint enums, which settles most cases in linear time."""
    lists = [listed_values(schema) if isinstance(schema, dict) else None for schema in schemas]
    values = [value for listed in lists for value in listed or ()]
    distinct = {value for value in values if not isinstance(value, list | dict)}
    return all(lists) and len(distinct) == len(values)


def _exclude_others(narrow: list[Any], wide: list[Any], shared: Schema) -> bool:
    """Return whether llguidance finds that no value fits one of `narrow` and another of `wide`."""
    if not (half := len(wide) // 2):
        return True
    halves = slice(half), slice(half, None)
    for ours, theirs in (halves, halves[::-1]):
        both = [shared, {"anyOf": narrow[ours]}, {"anyOf": wide[theirs]}]
        schema = {"allOf": both, "x-guidance": {"lenient": True, "coerce_one_of": True}}
        error = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
        if not error.startswith("Unsatisfiable schema"):
            return False
    return all(_exclude_others(narrow[part], wide[part], shared) for part in halves)
