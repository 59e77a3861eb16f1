"""GBNF means what it means in llama.cpp: any reading of a text counts."""

import contextlib
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outrider import RequestError
from outrider.structured_output.compiler import GrammarCompiler
from outrider.structured_output.gbnf import lexemes
from outrider.structured_output.gbnf.lark import gbnf_to_lark
from outrider.structured_output.source import GrammarSource, Structure
from tests.structured_output.languages import (
    END,
    PIECES,
    VOCABULARY,
    X,
    Y,
    accepts,
    allowed,
    encode,
    matcher_of,
    texts_of,
)

LONGEST = 5
TERMINALS = {
    '"a"': {"a"},
    '"b"': {"b"},
    '"ab"': {"ab"},
    '"aab"': {"aab"},
    '"\\u00e9"': {"é"},
    '"b\\xE9"': {"bé"},
    '""': {""},
    "[ab]": {"a", "b"},
    "[bé]": {"b", "é"},
}
WITH_TOKENS = TERMINALS | {"<x>": {"X"}, f"<[{X}-{Y}]>": {"X", "Y"}, f"<[{Y}]>": {"Y"}}
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9)}
NAMES = ["root", "start", "Start"]


def joined(starts, ends):
    return {start + end for start in starts for end in ends if len(start + end) <= LONGEST}


def expressions(leaves):
    """Draw a terminal, a rule's name, or a tuple of an operator and its operands."""
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.tuples(st.sampled_from("|  "), inner, inner)
            | st.tuples(st.sampled_from(list(REPEATS)), inner)
        ),
        max_leaves=8,
    )


@st.composite
def grammars(draw):
    """Draw rules by name. Each has a terminal as one alternative, so that it can end."""
    names = NAMES[: draw(st.integers(1, 3))]
    terminals = list(draw(st.sampled_from([TERMINALS, TERMINALS, WITH_TOKENS])))
    parts, ways_out = expressions(terminals + names * 2), st.sampled_from(terminals)
    return {name: ("|", (" ", draw(parts), draw(parts)), draw(ways_out)) for name in names}


def printed(rules):
    def text_of(part):
        match part:
            case (operator, left, right):
                return f"({text_of(left)} {operator} {text_of(right)})"
            case (repeat, item):
                return text_of(item) + repeat
        return part

    return "\n".join(f"{name} ::= {text_of(body)}" for name, body in rules.items())


def language(rules):
    """Return the grammar's short texts, by applying its rules until no new one appears."""

    def texts(part):
        match part:
            case ("|", left, right):
                return texts(left) | texts(right)
            case (" ", left, right):
                return joined(texts(left), texts(right))
            case (repeat, item):
                (least, most), once, copies = REPEATS[repeat], texts(item), [{""}]
                while len(copies) <= most:
                    copies.append(joined(copies[-1], once))
                return set().union(*copies[least:])
        return (WITH_TOKENS | known)[part]

    known, before = {name: set() for name in rules}, None
    while known != before:
        before, known = known, {name: texts(body) for name, body in rules.items()}
    return known["root"]


@settings(max_examples=2 * settings.default.max_examples)
@given(grammars())
def test_a_grammar_allows_just_its_own_texts(rules):
    assert texts_of(matcher_of("gbnf", printed(rules)), "abéXY", LONGEST) == language(rules)


@settings(max_examples=settings.default.max_examples // 2 + 1)
@given(grammars())
@example({"root": (" ", ("+", "[ab]"), (" ", '"b"', ("?", "root")))})
@example({"root": (" ", ("+", "[ab]"), (" ", '"b"', "<x>"))})
def test_a_grammar_too_large_to_analyse_is_still_exact(rules):
    with mock.patch.object(lexemes, "_MAX_VISITS", 3):
        matcher = matcher_of("gbnf", printed(rules))
    assert texts_of(matcher, "abéXY", LONGEST) == language(rules)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r'root ::= "d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
        (r"root ::= [\u0430-\u044F]{2} [\U0001F40E]", ["да🐎"], ["da🐎"]),
        (r'root ::= "\x41\x7F\t\r\n\\\"\[\]\-/"', ['A\x7f\t\r\n\\"[]-/'], [""]),
        (r"root ::= [a-c\-]+", ["a-c"], ["d", "\\"]),
        (r"root ::= [-a] [a-] [&&~~^[/\]]+", ["--&~^[/]", "aa&"], ["ab&"]),
        (r"root ::= [^\n] .", ["é\n"], ["\né", "a"]),
        ('root ::= stem "s" ("," root)?\nstem ::= [a-z]+', ["cats,ss"], ["cat", "s"]),
        ('root ::= "(" root ")" | stem "s"\nstem ::= [a-z]+', ["((cats))"], ["(cat)"]),
        ('root ::= "(" root? ")" gap "\\n"\ngap ::= "\\n"*', ["(()\n\n)\n"], ["(())\n"]),
        ('root ::= key " "* " " "=" root?\nkey ::= [a-z]{2}', ["ab =cd   ="], ["ab="]),
        ('root ::= "(" root ")" | "a" root "!" | "abc" | "b"', ["ab!", "(abc)"], ["ab"]),
        ('root ::= start "-" end\nstart ::= "9"\nend ::= "5"', ["9-5"], ["9"]),
        ('root ::= A a a-b a_b\nA ::= "1"\na ::= "2"\na-b ::= "3"\na_b ::= "4"', ["1234"], []),
        ('root ::= "north"\n    | "south" |\n\n "east"\n', ["north", "south", "east"], [""]),
        ('\ufeff# start: x\r\nroot ::= # why\r\n ( "#" # no\r\n b )\r\nb ::= "b"', ["#b"], ["#"]),
        ('root ::= "\nstart: "', ["\nstart: "], [""]),
        ('root ::= "ab"{ 2 , 3 } "c"{0} "d"{1,}?', ["abab", "abababdd"], ["ab", "ababc"]),
        ('root ::= "a"\nroot ::= | "b" []', ["", "b"], ["a"]),
        ('root ::= "b" "é" | "bé"', ["bé"], ["b"]),
        ('root ::= ("a" bc{1} | "b") | ("abc" | "c")\nbc ::= "bc" | "b" "c"', ["abc", "c"], ["a"]),
        ('root ::= root "+" [0-9] | [0-9]', ["1+2+3"], ["1+"]),
        ("root ::= " + "(" * 100 + '"a"' + ")?" * 100, ["a", ""], ["aa"]),
    ],
)
def test_what_a_grammar_matches(source, good, bad):
    matcher = matcher_of("gbnf", source)
    assert [text for text in good + bad if accepts(matcher, text)] == good


def test_token_terminals():
    [word], text = encode("<b>"), encode("ab")
    thoughts = matcher_of("gbnf", "root ::= <x> !<y>* <y> .*")
    assert accepts(thoughts, [X, *text, X, word, Y, *text])
    assert not accepts(thoughts, [X, *text])
    assert not accepts(thoughts, [X, Y, Y])

    counted = matcher_of("gbnf", f'root ::= !<[{Y},97-98]>{{2}} "c"')
    assert accepts(counted, [*text, X, *encode("c")])
    assert set(range(len(PIECES))) - set(allowed(counted)) == {97, 98, Y, END}

    assert accepts(matcher_of("gbnf", 'root ::= !<x>+ "end"'), "the end")

    # A token that a terminal names is no longer text.
    named = matcher_of("gbnf", 'root ::= "a" <b> .*')
    assert accepts(named, [97, word, *b"<b>"])
    assert not accepts(named, [97, *b"<b>"])
    assert not accepts(named, [97, word, word])


def test_a_rule_that_never_ends_goes_on():
    matcher = matcher_of("gbnf", 'root ::= "c" root')
    assert matcher.consume_tokens(list(b"ccc"))
    assert allowed(matcher) == [ord("c")]


def test_the_usual_shape_of_a_string_stays_one_lexeme():
    """One character at a time, its mask would run the parser for the whole vocabulary."""
    source = r"""
        root ::= text | "[" gap (root ("," gap root)*)? "]"
        text ::= "'" ([^'\\] | "\\" ['\\])* "'" gap
        gap ::= " "{0,4}
    """
    lines = gbnf_to_lark(source, VOCABULARY)[0].splitlines()
    assert "{0,}" in " ".join(line for line in lines if line.startswith("LEXEME"))
    assert sum("{0,}" in line for line in lines if line.startswith("group")) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('main ::= "a"', "the rule root is missing"),
        ('root ::= "a"\nunused ::= other', "the rule other is missing"),
        ('root ::= "a"\n  "b"', "line 2, column 3: expected the name of a rule"),
        (r'root ::= "\d"', r"\\d is no valid escape"),
        (r'root ::= "\u12"', r"\\u is no valid escape"),
        (r'root ::= "\ud83d\udc0e"', "a surrogate"),
        (r'root ::= "\U00110000"', "is no character"),
        ("root ::= [z-a]", "matches no character"),
        ('root ::= "a', "not closed"),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a"{3,2}', "below the lower"),
        ("root ::= *", "expected the end of the line"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[9999]>", "a token id from 0 to"),
        ('root ::= !<x>? "a"', "a negated token"),
        ('root ::= "a" loop\nloop ::= loop "b"', "no text matches it"),
        ("root ::= " + "(" * 101, "the limit of 100"),
    ],
)
def test_what_is_no_grammar_is_refused_with_the_reason(source, message):
    with pytest.raises(ValueError, match=message):
        matcher_of("gbnf", source)


SYNTAX = [*'"[]()<>!|*+?{},.-^\\#\n\r 0a\0é\ud800', "::=", "\\u", "\\x", "<[", "root"]
noise = st.lists(st.sampled_from(SYNTAX), max_size=3).map("".join)


@st.composite
def damaged_grammars(draw):
    source = printed(draw(grammars()))
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(len("root ::= "), len(source)))
        source = source[:place] + draw(noise) + source[place + draw(st.integers(0, 1)) :]
    return source


any_source = damaged_grammars() | st.text() | st.text().map("root ::= ".__add__)


@settings(max_examples=2 * settings.default.max_examples)
@given(damaged_grammars())
def test_what_the_parser_takes_compiles(source):
    try:
        gbnf_to_lark(source, VOCABULARY)
    except ValueError:
        return
    assert allowed(matcher_of("gbnf", source))


@pytest.fixture(scope="module")
def compiler():
    with contextlib.closing(GrammarCompiler(PIECES, [X, Y], [END], encode)) as compiler:
        yield compiler


@given(any_source)
def test_any_text_compiles_or_is_refused_with_its_reason(compiler, source):
    grammar = GrammarSource("start: @part", {"part": Structure("gbnf", source)}, "grammar")
    refusal = ""
    try:
        compiler.compile(grammar, None, 1)
    except RequestError as error:
        refusal = str(error)
    # A worker that crashes is reported as one that passed a limit.
    assert "compiling it passed the limit" not in refusal
