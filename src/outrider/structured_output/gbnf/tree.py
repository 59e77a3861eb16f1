"""The syntax tree of a GBNF grammar. Nodes compare by identity, so they are cheap as keys."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# Sorted ranges of code points or token ids that do not touch. Both ends are included.
Ranges = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class CharClass:
    ranges: Ranges


@dataclass(eq=False)
class TokenSet:
    """Matches one whole token out of `ranges`, or, when `negated`, any other."""

    ranges: Ranges
    negated: bool = False


@dataclass(eq=False)
class RuleRef:
    name: str


@dataclass(eq=False)
class Concatenation:
    items: list["Node"]


@dataclass(eq=False)
class Alternatives:
    items: list["Node"]


@dataclass(eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


Node = Text | CharClass | TokenSet | RuleRef | Concatenation | Alternatives | Repeat
Rules = dict[str, Node]

LAST_CHARACTER = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)


def sequence(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Concatenation(items)


def choice(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Alternatives(items)


def character(text: str) -> CharClass:
    return CharClass(((ord(text), ord(text)),))


def any_character() -> CharClass:
    return CharClass(complement([SURROGATES], LAST_CHARACTER))


def children(node: Node) -> list[Node]:
    if isinstance(node, Concatenation | Alternatives):
        return node.items
    return [node.item] if isinstance(node, Repeat) else []


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield these nodes and all below them, once each, without following references."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += children(node)


def map_children(node: Node, change: Callable[[Node], Node]) -> Node:
    if isinstance(node, Concatenation | Alternatives):
        return type(node)([change(item) for item in node.items])
    return Repeat(change(node.item), node.least, node.most) if isinstance(node, Repeat) else node


def complement(ranges: Iterable[tuple[int, int]], last: int) -> Ranges:
    """Return the numbers from 0 to `last` that none of the ranges holds. They may overlap."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, last)) if start <= last else tuple(gaps)


def merged(ranges: Iterable[tuple[int, int]], last: int) -> Ranges:
    return complement(complement(ranges, last), last)
