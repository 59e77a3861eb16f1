"""Rewrites rules into others of the same language that suit llguidance."""

from bisect import bisect_left
from collections.abc import Collection

from outrider.structured_output.gbnf import tree
from outrider.structured_output.gbnf.tree import (
    Alternatives,
    Concatenation,
    Node,
    Ranges,
    Repeat,
    RuleRef,
    Rules,
    TokenSet,
)

# This is llama.cpp's limit on the count of any repetition.
_MAX_COPIES = 2000


def without_tail_recursion(rules: Rules) -> Rules:
    """Turn `list ::= item ("," list)?` into `list ::= (item ",")* item`.

    GBNF's authors write loops that way, and an Earley parser pays for every round of such a loop
    again at each character. A rule that can only call itself, and so never ends, stays as it is.
    """
    rewritten = {}
    for name, body in rules.items():
        loop, rest = _split_at_tail_call(body, name)
        rewritten[name] = Concatenation([Repeat(loop, 0, None), rest]) if loop and rest else body
    return rewritten


def _split_at_tail_call(node: Node, name: str) -> tuple[Node | None, Node | None]:
    """Return `loop` and `rest` such that the node equals `loop name | rest`."""
    match node:
        case RuleRef() if node.name == name:
            return Concatenation([]), None
        case Repeat(item, 0, 1):
            loop, rest = _split_at_tail_call(item, name)
            return loop, Repeat(rest, 0, 1) if rest else Concatenation([])
        case Concatenation([*start, last]):
            loop, rest = _split_at_tail_call(last, name)
            if loop:
                return Concatenation([*start, loop]), rest and Concatenation([*start, rest])
        case Alternatives(items):
            halves = [_split_at_tail_call(item, name) for item in items]
            if loops := [loop for loop, _ in halves if loop]:
                rests = [rest for _, rest in halves if rest]
                return tree.choice(loops), tree.choice(rests) if rests else None
    return None, node


def named_tokens(rules: Rules) -> list[tuple[int, int]]:
    nodes = tree.walk(rules.values())
    return [span for node in nodes if isinstance(node, TokenSet) for span in node.ranges]


def with_disjoint_tokens(
    rules: Rules, vocab_size: int, special: Collection[int], ends: Collection[int]
) -> Rules:
    """Make any two token terminals equal or disjoint, since llguidance follows only one that fits.

    Afterwards a terminal lists the ids that it matches, and `negated` only records that these
    include ordinary tokens, which text could match too.
    """
    if not (named := named_tokens(rules)):
        return rules
    last, ending = vocab_size - 1, [(token, token) for token in ends]
    no_text = [*named, *tree.merged(((token, token) for token in special), last)]
    ordinary = tree.complement([*no_text, *ending], last)
    cuts = sorted({edge for low, high in (*no_text, *ending) for edge in (low, high + 1)})

    def terminals(ranges: Ranges) -> list[Node]:
        return [
            TokenSet(((cuts[index], cuts[index + 1] - 1),))
            for low, high in ranges
            for index in range(bisect_left(cuts, low), bisect_left(cuts, high + 1))
        ]

    def other_terminals(node: TokenSet) -> list[Node]:
        return terminals(tree.complement([*node.ranges, *ordinary, *ending], last))

    def rewritten(node: Node) -> Node:
        match node:
            case Repeat(TokenSet(negated=True) as item, 0 | 1, None):
                # Any number of ordinary tokens is any text, and text can be followed by more text.
                text = Repeat(tree.any_character(), 0, None)
                if not (others := other_terminals(item)):
                    return Repeat(tree.any_character(), node.least, None)
                first = [Alternatives([tree.any_character(), *others])] * node.least
                return Concatenation(
                    [*first, text, Repeat(Concatenation([Alternatives(others), text]), 0, None)]
                )
            case Repeat(TokenSet(negated=True) as item, count, most) if (
                most == count <= _MAX_COPIES
            ):
                # Written out, it is plain to `Lexemes` that text comes only after the last one.
                return Concatenation([rewritten(item)] * count)
            case TokenSet(negated=True):
                return Alternatives([TokenSet(ordinary, negated=True), *other_terminals(node)])
            case TokenSet():
                return tree.choice(terminals(node.ranges))
        return tree.map_children(node, rewritten)

    return {name: rewritten(body) for name, body in rules.items()}
