"""Choices, regexes and schemas allow what they say, and lead to no dead end."""

import json

import jsonschema
import pytest

from tests.sampling.grammar.languages import accepts, allowed, encode, matcher_of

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
    verdicts = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in MAPS]
    assert set(verdicts) == {True, False}
    assert [accepts(matcher, json.dumps(value)) for value in MAPS] == verdicts


def test_no_comma_is_offered_when_no_name_is_left():
    schema = {"required": ["v"], "patternProperties": {"^v$": {"type": "boolean"}}}
    matcher = matcher_of("json_schema", json.dumps(schema | {"additionalProperties": False}))
    assert matcher.consume_tokens(encode('{"v": true'))
    assert allowed(matcher) == [ord("}")]
