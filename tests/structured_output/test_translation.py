"""Choices, regexes and schemas allow what they say, and lead to no dead end."""

import json
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests.structured_output.languages import accepts, allowed, encode, matcher_of

AM_PM = {"type": "string", "enum": ["am", "pm"], "title": "Half"}
FLAGS = {"type": "object", "additionalProperties": {"type": "boolean"}}
MAPS = [{}, {"am": True}, {"am": True, "pm": False}, {"pm": True}, {"am": 1}, {"noon": True}]


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("choice", json.dumps(["", "a", "ab", 'é"\\/\x7f🐎']), ["", "ab", 'é"\\/\x7f🐎'], ["b"]),
        ("regex", r"d\u00e9c/\/\\", ["déc//\\"], ["dec//\\"]),
        ("regex", r"[a-z]+s( *) ", ["cats "], ["cats"]),
        ("regex", r"\d[\d]", ["42"], ["٤2", "4٢"]),
        ("regex", "", [""], ["a"]),
        ("gbnf", '\ufeffstart: "d\\u00e9c" /[0-9]+/', ["déc31"], ["déc"]),
    ],
)
def test_what_is_matched(kind, source, good, bad):
    matcher = matcher_of(kind, source)
    assert [text for text in good + bad if accepts(matcher, text)] == good


def test_a_regex_that_ends_in_half_an_escape_is_refused():
    with pytest.raises(ValueError, match="backslash"):
        matcher_of("regex", "a\\")


@pytest.mark.parametrize(
    "schema",
    [
        FLAGS | {"propertyNames": AM_PM},
        FLAGS | {"propertyNames": AM_PM, "required": ["am", "pm"]},
        FLAGS | {"propertyNames": {"$ref": "#/$defs/Half"}, "$defs": {"Half": AM_PM}},
        FLAGS | {"propertyNames": {"const": "pm"}},
        FLAGS | {"propertyNames": {"type": "string", "pattern": "^.m$"}},
        FLAGS | {"propertyNames": AM_PM, "properties": {"am": {"const": 1}, "noon": {}}},
        {
            "properties": {"am": {}, "pm": {}},
            "patternProperties": {"^[ap]m$": {"type": "boolean"}},
            "additionalProperties": False,
        },
        {
            "properties": {"am": {}},
            "patternProperties": {"^[ap]m$": {"type": "boolean"}},
            "additionalProperties": False,
        },
    ],
)
def test_the_keys_of_a_map_are_held_to_their_schema(schema):
    matcher = matcher_of("json_schema", json.dumps(schema))
    valid = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in MAPS]
    assert set(valid) == {True, False}
    assert [accepts(matcher, json.dumps(value)) for value in MAPS] == valid


def test_no_comma_is_offered_when_no_name_is_left():
    schema = {"required": ["v"], "patternProperties": {"^v$": {"type": "boolean"}}}
    matcher = matcher_of("json_schema", json.dumps(schema | {"additionalProperties": False}))
    assert matcher.consume_tokens(encode('{"v": true'))
    assert allowed(matcher) == [ord("}")]


def operation(sign):
    operand = {"$ref": "#/$defs/term"}
    properties = {"sign": {"const": sign}, "left": operand, "right": operand}
    return {"type": "object", "properties": properties, "required": [*properties]}


NUMBERS = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TERM = {"oneOf": [{"$ref": "#/$defs/sum"}, {"$ref": "#/$defs/product"}, {"type": "integer"}]}
VALUES = [1, 7, 2.5, "a", "ba", None, {}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2}, [1], []]
VALUES += [{"sign": "+", "left": {"sign": "*", "left": 1, "right": 2}, "right": 3}, {"sign": "+"}]


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "string"}, {"type": "null"}, {"type": "array"}]},
        {"oneOf": [{"type": "array", "items": {"type": kind}} for kind in ("string", "integer")]},
        {"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]},
        {"type": "number", "oneOf": [{"maximum": 1}, {"exclusiveMinimum": 5}]},
        {"oneOf": [{"const": number, "title": "a number"} for number in range(600)]},
        {"oneOf": [operation(sign) | {"required": ["sign"]} for sign in ["+", *range(150)]]}
        | {"$defs": {"term": {}}},
        NUMBERS | {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        TERM | {"$defs": {"term": TERM, "sum": operation("+"), "product": operation("*")}},
    ],
)
def test_a_value_fits_just_one_branch_of_a_one_of(schema):
    matcher = matcher_of("json_schema", json.dumps(schema))
    valid = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in VALUES]
    assert set(valid) == {True, False}
    assert [accepts(matcher, json.dumps(value)) for value in VALUES] == valid


@pytest.mark.parametrize(
    "branches",
    [
        [{"type": "integer"}, {"type": "number"}],
        [{"const": 1}, {"type": "null"}, {"enum": [1.0, 2]}],
        [{"type": "string", "pattern": "^b"}, {"type": "string", "pattern": "a$"}],
        [{"type": "object", "required": ["a"]}, {"type": "object", "required": ["a", "b"]}],
        [{"required": ["a"]}, {"required": ["b"]}],
    ],
)
def test_branches_that_overlap_are_refused(branches):
    with pytest.raises(ValueError, match="two branches of a oneOf"):
        matcher_of("json_schema", json.dumps({"oneOf": branches}))


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Leaf | Branch", Field(discriminator="kind")]] = []


def test_an_object_must_have_the_optional_tag_that_tells_it_apart():
    matcher = matcher_of("json_schema", json.dumps(Branch.model_json_schema()))
    inner = {"kind": "branch", "children": [{"kind": "leaf"}]}
    assert accepts(matcher, json.dumps({"children": [inner]}))
    assert not accepts(matcher, json.dumps({"children": [{}]}))


names = st.lists(st.sampled_from("ab"), unique=True)
SIMPLE = [{"const": 1}, {"enum": [2, "a"]}, {"type": "integer"}, {"type": "string"}, {}]


@st.composite
def schemas(draw, depth=2):
    listed = draw(names)
    if not (depth and draw(st.integers(0, 2))):
        return draw(st.sampled_from([*SIMPLE, {"required": listed}, {"$ref": "#/$defs/one"}]))
    return {
        "type": "object",
        "properties": {name: draw(schemas(depth - 1)) for name in listed},
        "required": [name for name in listed if draw(st.booleans())],
        "additionalProperties": draw(st.booleans()),
    }


@given(st.lists(schemas(), min_size=2, max_size=3))
def test_no_one_of_allows_a_value_that_fits_two_branches(branches):
    schema = {"oneOf": branches, "$defs": {"one": {"const": 1}}}
    try:
        matcher = matcher_of("json_schema", json.dumps(schema))
    except ValueError:
        reject()
    for value in [*VALUES, {"a": "a"}, {"b": 1, "a": 2}, {"a": {"b": 1}}, {"a": {}, "b": 1}]:
        if accepts(matcher, json.dumps(value)):
            jsonschema.Draft202012Validator(schema).validate(value)
