"""Rewrites a JSON schema into one of the same meaning that llguidance can enforce."""

import json
from collections.abc import Callable
from typing import Any, TypeGuard

from llguidance import LLMatcher, LLTokenizer

from outrider.structured_output.json_schema import ANNOTATIONS, listed_values, referred_to
from outrider.structured_output.one_of import Schema, with_exclusive_branches
from outrider.structured_output.string_formats import FORMATS

# Models write JSON with these spaces, and only where spaces are fixed can the rest be forced.
_FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")


def enforceable(schema: Schema, lenient: bool, may_narrow: bool) -> Schema:
    """Rewrite a schema for llguidance. With `lenient`, keywords that it lacks are ignored."""
    own = given if isinstance(given := schema.get("x-guidance"), dict) else {}
    any_of = lenient or own.get("lenient") or own.get("coerce_one_of")
    narrowed: dict[str, tuple[Schema, Schema]] = {}

    def narrow(branch: Any, rule: Schema) -> Schema:
        """Narrow a branch. A reference gets a new definition, since it may be recursive."""
        if not _is_reference(branch):
            return _restricted(branch, rule)
        narrowed[name := f"narrowed-branch-{len(narrowed)}"] = branch, rule
        return {"$ref": f"#/$defs/{name}"}

    def rewritten(node: Schema) -> Schema:
        if isinstance(node.get("format"), str) and node["format"] not in FORMATS:
            del node["format"]
        # Pydantic's note on a union, beside which llguidance refuses a recursive reference.
        node.pop("discriminator", None)
        node = _without_exhausted_patterns(_without_property_names(node, schema))
        if any_of:
            return node
        return with_exclusive_branches(node, schema, narrow if may_narrow else None)

    result = dict(_map_schemas(schema, rewritten))
    if narrowed and isinstance(definitions := result.get("$defs", {}), dict):
        copies = {
            name: _restricted(referred_to(branch, result) or branch, rule)
            for name, (branch, rule) in narrowed.items()
        }
        result = result | {"$defs": definitions | copies}
    spaces = {} if own.get("whitespace_flexible") else _FIXED_SPACES
    style = {**spaces, "coerce_one_of": True, "lenient": lenient} | own
    return result | {"x-guidance": style}


def without_patterns(schema: Schema) -> Schema:
    return dict(_map_schemas(schema, lambda node: {k: node[k] for k in node if k != "pattern"}))


def _map_schemas(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to a copy of each schema within, and never to a value or a map of names."""
    if isinstance(node, list):
        return [_map_schemas(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[key] = {name: _map_schemas(schema, change) for name, schema in value.items()}
        elif key not in _VALUES:
            copy[key] = _map_schemas(value, change)
    return change(copy)


def _restricted(schema: Any, rule: Schema) -> Schema:
    """Merge `rule` into the schema if possible: llguidance refuses recursion under `allOf`."""
    [(key, more)] = rule.items()
    if isinstance(schema, dict) and key not in schema:
        return schema | rule
    own = schema.get(key) if isinstance(schema, dict) else None
    if isinstance(own, dict) and isinstance(more, dict):
        return {**schema, key: own | more}
    if isinstance(own, list) and isinstance(more, list):
        return {**schema, key: own + more}
    return {"allOf": [schema, rule]}


def _is_reference(schema: object) -> TypeGuard[Schema]:
    return isinstance(schema, dict) and schema.keys() - ANNOTATIONS == {"$ref"}


def _without_property_names(node: Schema, root: Schema) -> Schema:
    """Rewrite `propertyNames`, which Pydantic and Zod use for maps and llguidance lacks."""
    names = node.get("propertyNames")
    names = referred_to(names, root) if _is_reference(names) else names
    listed, others = node.get("properties", {}), node.get("additionalProperties", True)
    if not isinstance(names, dict) or not isinstance(listed, dict):
        return node
    rules = {
        k: v for k, v in names.items() if k not in ANNOTATIONS and (k, v) != ("type", "string")
    }
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    if not rules:
        return rest
    if "patternProperties" in node:
        return node
    closed = rest | {"additionalProperties": False}
    if rules.keys() == {"pattern"} and isinstance(rules["pattern"], str) and not listed:
        return closed | {"patternProperties": {rules["pattern"]: others}}
    if len(rules) > 1 or (keys := listed_values(rules)) is None:
        return node
    allowed = {key: listed.get(key, others) for key in keys if isinstance(key, str)}
    return closed | {"properties": dict.fromkeys(listed, False) | allowed}


def _without_exhausted_patterns(node: Schema) -> Schema:
    """Fold into the listed properties each of `patternProperties` that matches no other name.

    llguidance would allow a comma for one more property, and then find no name for it.
    """
    patterns, listed = node.get("patternProperties"), node.get("properties", {})
    required = node.get("required", [])
    if not (isinstance(patterns, dict) and isinstance(listed, dict) and isinstance(required, list)):
        return node
    names = [*listed, *(name for name in required if isinstance(name, str) and name not in listed)]
    for pattern, schema in list(patterns.items()) if names else ():
        # The pattern is left to llguidance, since `re` might read it differently.
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        matched = [name for name in names if _matches(matcher, name)]
        if matched and not _matches_another(matcher, matched):
            del patterns[pattern]
            listed |= {name: {"allOf": [listed.get(name, True), schema]} for name in matched}
            node["properties"] = listed
    return node


def _matches(matcher: LLMatcher, name: str) -> bool:
    return matcher.validate_tokens(list(_quoted(name))) == len(_quoted(name))


def _matches_another(start: LLMatcher, names: list[str]) -> bool:
    """Return whether the pattern allows a byte that leads away from all the given names."""
    texts = [_quoted(name) for name in names]
    known = {text[:length] for text in texts for length in range(len(text) + 1)}
    for prefix in known.difference(texts):
        matcher = start.deep_copy()
        matcher.consume_tokens(list(prefix))
        allowed = matcher.compute_logit_bias()
        # A backslash may only begin another spelling of the same name.
        onward = (prefix + bytes([b]) for b in range(255) if allowed[b] and b != ord("\\"))
        if not known.issuperset(onward):
            return True
    return False


def _quoted(name: str) -> bytes:
    return json.dumps(name, ensure_ascii=False).encode()
