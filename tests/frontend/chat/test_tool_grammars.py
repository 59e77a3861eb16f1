"""What the grammars of Gemma 4 and Qwen XML let an argument be. Neither writes it as JSON."""

import json
import re
import string

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.structured_output.source import Structure
from outrider.structured_output.string_formats import FORMATS
from tests.frontend.chat.chats import USER, accepts, rendered
from tests.support.marked_chats import CHATS
from tests.support.speech import TEMPLATES

BOTH = pytest.mark.parametrize("name", ["Gemma 4", "Qwen XML"])
QUOTE = '<|"|>'


@pytest.fixture
def takes(matcher_for):
    def acceptor_of(name, schema, strict=True, **more):
        tool = Tool("t", None, {"properties": {"a": schema}, **more}, strict)
        template = CHATS[name].template if name in CHATS else TEMPLATES[name]
        tokenizer = matcher_for.tokenizer
        settings = {"tools": [tool], "tool_choice": "required", "parallel_calls": False}
        _, shape = rendered(template, USER, tokens=tokenizer.added_by_text, **settings)
        matcher = matcher_for(*shape.grammar("")[:2])
        return lambda value: accepts(matcher, tokenizer.encode(written(name, value), False))

    return acceptor_of


def written(name, value):
    if name == "Gemma 4":
        text = json.dumps(value, separators=(",", ":")).replace('"', QUOTE)
        text = QUOTE + value + QUOTE if isinstance(value, str) else text
        return f"<|tool_call>call:t{{a:{text}}}<tool_call|>"
    call = f"<function=t>\n<parameter=a>\n{value}\n</parameter>\n</function>"
    return f"</think>\n\n<tool_call>\n{call}\n</tool_call>"


def assert_agrees_with_jsonschema(accepted, schema, values):
    valid = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in values]
    assert set(valid) == {True, False}
    assert list(map(accepted, values)) == valid


@BOTH
@pytest.mark.parametrize(
    "rules",
    [
        {"pattern": r"^[a-c]+\d$"},
        {"pattern": "^a"},
        {"pattern": "b/"},
        {"pattern": r"^a|1$|[|^]\$"},
        {"pattern": "(^$)|(^a.*$)"},
        {"pattern": "^[^1]*$", "minLength": 1, "maxLength": 3},
        {"maxLength": 2},
    ],
    ids=str,
)
def test_a_string_keeps_to_its_pattern_and_length(takes, name, rules):
    schema = {"type": "string", **rules}
    values = ["", "a", "ab1", "cb/a", "b1", "x\nb/", "^$.", 'é"\\', "ba"]
    assert_agrees_with_jsonschema(takes(name, schema), schema, values)


@BOTH
def test_a_string_keeps_to_its_format_or_is_null(takes, name):
    accepted = takes(name, {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]})
    assert list(map(accepted, ["2024-02-29", None, "2023-02-29", "today"])) == [1, 1, 0, 0]
    assert takes(name, {"type": "string", "format": "path"})("any/thing")


@BOTH
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_the_tool_is_strict(takes, name):
    schema = {"type": "string", "pattern": "^(?!a)", "maxLength": 2}
    assert list(map(takes(name, schema, strict=False), ["ab", "abc"])) == [True, False]
    with pytest.raises(ValueError, match="look-around"):
        takes(name, schema)


def test_qwens_end_tag_ends_a_string_whatever_its_pattern(takes):
    accepted = takes("Qwen XML", {"type": "string", "pattern": "a"})
    assert (accepted("a</parameter"), accepted("a</parameter>")) == (True, False)


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"items": False},
        {"minItems": 2, "maxItems": 2},
        {"maxItems": 1},
        {"items": {"type": "null"}, "minItems": 3, "maxItems": 4},
    ],
    ids=str,
)
def test_gemmas_tuples_keep_to_their_items(takes, rules):
    schema = {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], **rules}
    values = [[1, "b", None, None, None][:n] for n in range(6)] + [["b"], [1, 1], [1, "b", 2]]
    assert_agrees_with_jsonschema(takes("Gemma 4", schema), schema, values)


def test_what_stands_beside_a_reference_holds_only_there(takes):
    word = {"$ref": "#/$defs/a%20word"}
    schema = {"type": "array", "prefixItems": [word | {"maxLength": 1}, word]}
    accepted = takes("Gemma 4", schema, **{"$defs": {"a word": {"type": "string"}}})
    assert list(map(accepted, [["a", "bb"], ["aa", "b"], ["a", 1]])) == [True, False, False]


@pytest.mark.parametrize(
    ("name", "schema", "value", "cause"),
    [
        ("Gemma 4", {"type": "array", "uniqueItems": True}, [1, 1], "uniqueItems"),
        ("Gemma 4", {"allOf": [{"minimum": 1}, {"maximum": 2}]}, 3, "several schemas"),
        ("Gemma 4", {"type": "integer", "anyOf": [{"const": 1}]}, 2, "anyOf beside a type"),
        ("Gemma 4", {"$ref": "#/nowhere"}, 1, r"\$ref"),
        ("Qwen XML", {"type": "string", "not": {"const": "a"}}, "a", "not"),
        ("Qwen XML", {"type": ["string", "integer"], "maxLength": 1}, "ab", "another type"),
        ("Qwen XML", {"allOf": [{"type": "string"}, {"maxLength": 1}]}, "ab", "several schemas"),
    ],
)
def test_a_strict_tool_is_refused_where_others_ignore_a_keyword(takes, name, schema, value, cause):
    assert takes(name, schema, strict=False)(value)
    with pytest.raises(RequestError, match=f"t is strict, .* cannot enforce .*{cause}"):
        takes(name, schema)


@BOTH
def test_a_strict_tool_is_refused_for_a_rule_about_all_its_arguments(takes, name):
    with pytest.raises(RequestError, match="cannot enforce minProperties"):
        takes(name, {}, minProperties=1)


@BOTH
def test_a_strict_tool_is_refused_if_a_value_fits_two_branches(takes, name):
    assert takes(name, {"oneOf": [{"enum": ["a", "b"]}, {"const": "c\x7f"}]})("c\x7f")
    overlapping = {"oneOf": [{"enum": ["a", "b"]}, {"const": "a"}]}
    assert takes(name, overlapping, strict=False)("a")
    with pytest.raises(ValueError, match="two branches"):
        takes(name, overlapping)
    with pytest.raises(ValueError, match="two branches"):
        takes(name, {"oneOf": [{"type": "object", "required": [key]} for key in "bc"]})


@BOTH
def test_a_strict_tool_is_held_to_large_bounds(takes, name):
    schema = {"type": "string", "pattern": "^[ab]*$", "minLength": 1001, "maxLength": 1002}
    accepted = takes(name, schema)
    assert [accepted("a" * length) for length in (1000, 1001, 1003)] == [False, True, False]
    assert takes(name, {"type": "string", "maxLength": 2**63})("a")
    assert takes(name, {"type": "array", "maxItems": 99_999_999})([1])
    assert not takes(name, {"type": "array", "minItems": 10_001})([1])


EXAMPLES = {
    "date": ["2000-02-29", "1999-12-31"],
    "time": ["23:59:59.25+05:30"],
    "date-time": ["2026-01-30T08:00:00Z"],
    "duration": ["P1Y2M3DT4H5M6S", "PT90M", "P2W"],
    "hostname": ["localhost", "a-1.example"],
    "email": ["first.last+tag@mail.example"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::1", "2001:db8::", "2001:db8:0:0:0:0:2:1"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://u@a.example:8/b%20c/?d=e&f#g", "file:///a", "urn:a:b", "http://[::1]/"],
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_takes_the_usual_spellings_and_none_that_json_would_not(matcher_for, name):
    assert all(re.fullmatch(FORMATS[name], example) for example in EXAMPLES[name])
    schema = json.dumps({"type": "string", "format": name})
    matcher = matcher_for("start: @it", {"it": Structure("json_schema", schema)})

    @given(st.from_regex(FORMATS[name], fullmatch=True, alphabet=string.printable))
    def json_takes(text):
        tokens = matcher_for.tokenizer.encode(json.dumps(text), False)
        assert accepts(matcher, tokens)

    json_takes()
