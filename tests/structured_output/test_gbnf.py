"""GBNF means what it means in llama.cpp: any reading of a text counts."""

import random
from collections import Counter

import pytest

from outrider.structured_output.gbnf import lexemes
from outrider.structured_output.gbnf.lark import gbnf_to_lark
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


def joined(starts, ends):
    return {start + end for start in starts for end in ends if len(start + end) <= LONGEST}


def random_part(choices, names, terminals, depth):
    """Return a part's GBNF, and a function from each rule's short texts to the part's own."""
    kind = choices.choice(["terminal", "terminal", "rule"] + ["|", " ", " ", "repeat"] * depth)
    if kind == "terminal":
        terminal = choices.choice(list(terminals))
        return terminal, lambda known: terminals[terminal]
    if kind == "rule":
        name = choices.choice(names)
        return name, lambda known: known[name]
    left, of_left = random_part(choices, names, terminals, depth - 1)
    if kind == "repeat":
        sign = choices.choice(list(REPEATS))

        def repeated(known):
            (least, most), once, copies = REPEATS[sign], of_left(known), [{""}]
            while len(copies) <= most:
                copies.append(joined(copies[-1], once))
            return set().union(*copies[least:])

        return f"{left}{sign}", repeated
    right, of_right = random_part(choices, names, terminals, depth - 1)
    combine = set.union if kind == "|" else joined
    return f"({left} {kind} {right})", lambda known: combine(of_left(known), of_right(known))


def random_grammar(seed):
    """Return its GBNF and its short texts, which are found by applying the rules over and over."""
    choices = random.Random(seed)
    names = ["root", "start", "Start"][: choices.randint(1, 3)]
    terminals = WITH_TOKENS if seed % 4 == 0 else TERMINALS
    lines, rules = [], {}
    for name in names:
        body, of_body = random_part(choices, names, terminals, 3)
        way_out = choices.choice(list(terminals))
        lines.append(f"{name} ::= {body} | {way_out}")
        rules[name] = of_body, terminals[way_out]
    known, before = {name: set() for name in names}, None
    while known != before:
        before, known = known, {name: f(known) | texts for name, (f, texts) in rules.items()}
    return "\n".join(lines), known["root"]


def test_random_grammars_allow_just_their_own_texts():
    for seed in range(150):
        source, texts = random_grammar(seed)
        assert texts_of(matcher_of("gbnf", source), "abéXY", LONGEST) == texts, source


def test_a_grammar_too_large_to_analyse_is_still_exact(monkeypatch):
    monkeypatch.setattr(lexemes, "_MAX_VISITS", 3)
    for seed in range(20):
        source, texts = random_grammar(seed)
        assert texts_of(matcher_of("gbnf", source), "abéXY", LONGEST) == texts, source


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
    lines = gbnf_to_lark(source, VOCABULARY).lark.splitlines()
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


def test_a_damaged_grammar_is_refused_by_the_parser_or_compiles():
    choices, outcomes = random.Random(0), Counter()
    signs = [*'"[]()<>!|*+?{},.-^\\#\n\r 0a\0é\ud800', "::=", "\\u", "\\x", "<[", "root"]
    for seed in range(1000):
        source = list(random_grammar_text(seed % 40))
        for _ in range(choices.randint(1, 3)):
            place = choices.randrange(len(source))
            source[place : place + choices.randint(0, 1)] = choices.choices(signs)
        try:
            gbnf_to_lark("".join(source), VOCABULARY)
        except ValueError:
            outcomes["refused"] += 1
        else:
            outcomes["compiled"] += bool(allowed(matcher_of("gbnf", "".join(source))))
    assert min(outcomes["refused"], outcomes["compiled"]) > 100


def random_grammar_text(seed):
    return "root ::= " + random_part(random.Random(seed), ["root"], WITH_TOKENS, 3)[0] + ' | "a"'
