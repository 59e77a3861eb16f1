"""A tool whose one argument follows a regex or a Lark grammar, in every way of writing a string."""

import contextlib
import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from outrider.frontend.chat.conversation import Tool
from outrider.structured_output.gbnf.from_lark import enclosed_gbnf
from outrider.structured_output.gbnf.parser import parse
from outrider.structured_output.source import Enclosure, Structure
from tests.frontend.chat.chats import USER, accepts, rendered
from tests.support.marked_chats import CHATS
from tests.support.published_templates import source_of
from tests.support.speech import TEMPLATES

# Each format's template, and a call around the text.
FORMATS = {
    "Hermes": (
        TEMPLATES["Hermes"],
        lambda text: (
            '<tool_call>\n{"name": "t", "arguments": '
            + json.dumps({"input": text}, ensure_ascii=False)
            + "}\n</tool_call>"
        ),
    ),
    "Qwen XML": (
        TEMPLATES["Qwen XML"],
        "</think>\n\n<tool_call>\n<function=t>\n<parameter=input>\n{}\n</parameter>\n"
        "</function>\n</tool_call>".format,
    ),
    "GLM": (
        source_of("glm4_7"),
        "</think><tool_call>t<arg_key>input</arg_key><arg_value>{}</arg_value></tool_call>".format,
    ),
    "Gemma 4": (
        CHATS["Gemma 4"].template,
        '<|tool_call>call:t{{input:<|"|>{}<|"|>}}<tool_call|>'.format,
    ),
}
EVERY_FORMAT = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def takes(matcher_for):
    def acceptor_of(name, kind, source):
        schema = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
        tool, tokenizer = (
            Tool("t", None, schema, None, Structure(kind, source)),
            matcher_for.tokenizer,
        )
        (template, call), settings = FORMATS[name], {"tools": [tool], "tool_choice": "required"}
        _, shape = rendered(template, USER, tokens=tokenizer.added_by_text, **settings)
        matcher = matcher_for(*shape.grammar("")[:2])
        return lambda text: accepts(matcher, tokenizer.encode(call(text), False))

    return acceptor_of


DIFF = r"""
// Lines that add or remove text, under a file's name.
start: "--- " name LF change+ "end"i LF?
name: /(.+)/
change: ("+" | "-") /(.*)/ LF -> line
      | "@" INT~1..2 ["," "a".."c"] LF
%import common.LF
%import common.DIGIT -> INT
"""
NESTED = """
?start: item ("," item)*
item: WORD | "(" start ")" | ESCAPED_STRING
%import common (WORD, WS, ESCAPED_STRING)
%ignore WS
"""


@EVERY_FORMAT
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            DIFF,
            ['--- a "b"\n+\tx = "\\n" é\n-\nEnd\n', "--- a\n@12,b\nend"],
            ["--- a\nend", "--- a\n+x", "--- a\n@123\nend", "--- \n+x\nend", "--- a\nb\n+x\nend"],
        ),
        (NESTED, ["a", ' (a ,\n("\\"", b)) '], ["", "(a", "a b", '"a']),
        ("start: ANY\nANY: /[\\s\\S]+/", ['<a>\n\\"\x01'], [""]),
    ],
    ids=["diff", "nested", "anything"],
)
def test_the_text_follows_its_lark_grammar(takes, name, grammar, good, bad):
    accepted = takes(name, "gbnf", grammar)
    assert [*map(accepted, good + bad)] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(("name", "tag"), [("Qwen XML", "</parameter>"), ("GLM", "</arg_value>")])
def test_bare_text_cannot_hold_the_tag_at_which_its_parser_would_stop(takes, name, tag):
    accepted = takes(name, "gbnf", DIFF)
    assert [accepted(f"--- a\n+{text}\n+b\nend") for text in (tag[:-1], tag)] == [True, False]


def test_anchors_at_the_ends_and_other_spellings(takes):
    accepted = takes("Hermes", "regex", r"(?m)^a{,2}$|^(b)\Z")
    assert [*map(accepted, ["", "aa", "b", "aaa"])] == [True, True, True, False]
    assert takes("Hermes", "gbnf", r"""start: "it\'s\x21\\x" /[a\]]/""")("it's!\\x]")


ATOMS = [*'ab"n.é', r"\\", r"\n", r"\d", r"\W", r"\x22", r"[^a\n]", r"[!-\]]", "(?i:A)", "(?s:.)"]
regexes = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+?", "?", "{1,2}"]))
    ),
    max_leaves=4,
)
LETTERS = 'abAn"\\\n\té7'


@pytest.mark.parametrize("name", ["Hermes", "GLM"])
@given(regex=regexes, data=st.data())
def test_the_text_follows_its_regex_as_in_python(takes, name, regex, data):
    accepted = takes(name, "regex", regex)
    matching = st.from_regex(regex, fullmatch=True, alphabet=LETTERS)
    for text in data.draw(
        st.lists(matching | st.text(LETTERS, max_size=3), min_size=4, max_size=4)
    ):
        assert accepted(text) == bool(re.fullmatch(regex, text))


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "(?=a)b", "look-around"),
        ("regex", r"\p{Greek}", r"\\p is not supported"),
        ("regex", r"a\b", r"\\b is not supported"),
        ("regex", "[[:alpha:]]", "is not supported"),
        ("regex", "(a$|b)c", "inside it"),
        ("gbnf", r'start: "a\.b"', "unknown escape"),
        ("regex", "(a", "leaves a parenthesis open"),
        ("gbnf", "start: other", "other is missing"),
        ("gbnf", "start: %json {}", "not supported: %json"),
        ("gbnf", "start: A\n%import common.A", "common.A cannot be imported"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(takes, kind, source, cause):
    with pytest.raises(ValueError, match=cause):
        takes("Hermes", kind, source)


PIECES = [
    *'()[]|*+?~{},./\\"^$:-#\n 1aA',
    "start:",
    "%ignore",
    "%import common.",
    "(?i",
    "..",
    "\\u",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.booleans())
@example('start: "\\q" "b".."a"', False)
def test_any_source_is_translated_or_refused(source, is_regex):
    with contextlib.suppress(ValueError):
        assert "root" in parse(enclosed_gbnf(source, is_regex, Enclosure(True, '"')), [])
