"""Decides which parts of a grammar llguidance's lexer may match in one piece, as a lexeme.

GBNF has no lexer: any reading of a text counts. llguidance's lexer runs all the lexemes that the
parser expects for as long as one of them can go on, and never goes back, so under `[a-z]+ "s"` the
first lexeme would swallow the "s". Lexemes of one character are always right, but make the parser
run for every character of every token, which is many times slower.

So every part without recursion or tokens starts as one lexeme, and is split into its own parts for
as long as the lexer could run past a place where it should have ended.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import count
from operator import or_
from typing import NamedTuple

from outrider.structured_output.gbnf import tree
from outrider.structured_output.gbnf.tree import (
    Alternatives,
    CharClass,
    Concatenation,
    Node,
    Repeat,
    RuleRef,
    Rules,
    Text,
    TokenSet,
)

# After visiting this many states, the search gives up and every lexeme is one character.
_MAX_VISITS = 100_000


class _RegularPart(NamedTuple):
    """Describes a part without recursion. Sets of characters are bit masks, and may hold more.

    Attributes:
        number: Equal for parts that are written alike.
        first: The characters that it can begin with.
        extending: Those that can continue it after a whole match that is not empty.
        used: All its characters.
    """

    number: int
    nullable: bool
    first: int
    extending: int
    used: int


class Lexemes:
    """Splits a grammar into lexemes, or raises a ValueError if no split suits llguidance.

    `node in lexemes` says whether the node is a lexeme, where it is not inside another.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._numbers: dict[object, int] = {}
        self._summaries: dict[Node, _RegularPart | None] = {}
        self._split: set[Node] = set()
        self._letters: dict[Text, list[Node]] = {}
        self._visits = 0

        # One bit stands for each run of characters that the grammar never tells apart.
        nodes = list(tree.walk(rules.values()))
        spans = {span for node in nodes if isinstance(node, CharClass) for span in node.ranges}
        letters = {c for node in nodes if isinstance(node, Text) for c in node.text}
        spans.update((ord(letter), ord(letter)) for letter in letters)
        cuts = sorted({edge for low, high in spans for edge in (low, high + 1)})
        self._bits = {edge: index for index, edge in enumerate(cuts)}

        self.regular_rules = self._summarize_rules()
        while conflicts := self._conflicts():
            self._split |= conflicts

    def __contains__(self, node: Node) -> bool:
        if isinstance(node, CharClass):
            return True
        whole = node not in self._split and self._visits <= _MAX_VISITS
        return whole and self._summary(node) is not None

    def parts(self, node: Node) -> list[Node]:
        """Return what a node that is no lexeme is made of."""
        if isinstance(node, Text):
            if node not in self._letters:
                self._letters[node] = [tree.character(letter) for letter in node.text]
            return self._letters[node]
        if isinstance(node, Alternatives) and self._summary(node) is None:
            # A long list of words stays one lexeme, even beside a recursive alternative.
            regular = [item for item in node.items if self._summary(item)]
            if len(regular) > 1:
                others = [item for item in node.items if not self._summary(item)]
                node.items = [Alternatives(regular), *others]
        return tree.children(node)

    def _summarize_rules(self) -> list[str]:
        """Return the rules that need no parser, each after those that it uses."""
        waiting, users = {}, defaultdict(list)
        for name, body in self._rules.items():
            waiting[name] = {n.name for n in tree.walk([body]) if isinstance(n, RuleRef)}
            for used in waiting[name]:
                users[used].append(name)
        ready, regular = [name for name, uses in waiting.items() if not uses], []
        while ready:
            if self._summary(self._rules[name := ready.pop()]):
                regular.append(name)
                for user in users[name]:
                    waiting[user].remove(name)
                    ready += [] if waiting[user] else [user]
        # No other rule is regular. Saying so now keeps later look-ups from going round in circles.
        for name in self._rules.keys() - regular:
            self._summaries[self._rules[name]] = None
        return regular

    def _summary(self, node: Node) -> _RegularPart | None:
        if node not in self._summaries:
            self._summaries[node] = self._summarize(node)
        return self._summaries[node]

    def _summarize(self, node: Node) -> _RegularPart | None:
        parts = [part for item in tree.children(node) if (part := self._summary(item))]
        if isinstance(node, TokenSet) or len(parts) < len(tree.children(node)):
            return None
        numbers, used = tuple(part.number for part in parts), _union(part.used for part in parts)
        # `overlap` holds the characters with which a text could be read in two ways.
        first = extending = overlap = 0
        key: object
        match node:
            case RuleRef(name):
                return self._summaries[self._rules[name]]
            case CharClass(ranges):
                key, nullable = ranges, False
                first = used = self._mask(ranges)
            case Text(text):
                key, nullable, first = text, False, self._mask([(ord(text[0]),) * 2])
                used = self._mask((ord(letter), ord(letter)) for letter in set(text))
            case Alternatives():
                key, nullable = ("choice", numbers), any(part.nullable for part in parts)
                for part in parts:
                    overlap |= first & part.first
                    first, extending = first | part.first, extending | part.extending
            case Concatenation():
                key, nullable = ("sequence", numbers), True
                for part in parts:
                    overlap |= (extending | (first if nullable else 0)) & part.first
                    extending = part.extending | (extending | part.first if part.nullable else 0)
                    first |= part.first if nullable else 0
                    nullable = nullable and part.nullable
            case Repeat(_, least, most):
                [part] = parts
                key, nullable = (least, most, numbers), part.nullable or not least
                first, extending = part.first, part.extending
                if most != 1:
                    overlap = extending & first
                    extending |= first if part.nullable or least != most else 0
        number = self._numbers.setdefault(key, len(self._numbers))
        return _RegularPart(number, nullable, first, used if overlap else extending, used)

    def _mask(self, ranges: Iterable[tuple[int, int]]) -> int:
        return _union((1 << self._bits[high + 1]) - (1 << self._bits[low]) for low, high in ranges)

    def _conflicts(self) -> set[Node]:
        """Return the lexemes to split, from each set of terminals that the parser may expect.

        Two that begin alike conflict, since one could outrun the other. So does one that a
        character could either continue or follow.
        """
        automaton = _Automaton(self._rules, self)
        conflicts: set[Node] = set()
        pending, seen = [frozenset([_Automaton.START])], set()
        while pending and self._visits <= _MAX_VISITS:
            if (states := pending.pop()) in seen:
                continue
            seen.add(states)
            tokens, lexemes = self._expected(automaton, states)
            if lexemes and any(node.negated for node, _ in tokens):
                raise ValueError(_TOKEN_OR_TEXT)
            after_token = defaultdict(set)
            for token, after in tokens:
                after_token[token.ranges].add(after)
            pending += map(frozenset, after_token.values())
            for rivals in _overlapping(lexemes):
                pending.append(frozenset(after for _, _, after in rivals))
                if len({summary.number for _, summary, _ in rivals}) > 1:
                    conflicts.update(node for node, _, _ in rivals)
            for node, summary, after in lexemes:
                if summary.extending and node not in conflicts:
                    next_tokens, next_lexemes = self._expected(automaton, [after])
                    if any(token.negated for token, _ in next_tokens):
                        raise ValueError(_TOKEN_OR_TEXT)
                    if any(summary.extending & other.first for _, other, _ in next_lexemes):
                        conflicts.add(node)
        if self._visits > _MAX_VISITS:
            return set()
        return {node for node in conflicts if not isinstance(node, CharClass)}

    def _expected(
        self, automaton: "_Automaton", states: Iterable[int]
    ) -> tuple[list[tuple[TokenSet, int]], list["_Expected"]]:
        """Return the tokens and the lexemes that can come next, with the state after each."""
        tokens, lexemes = [], list[_Expected]()
        reached = set(pending := list(states))
        while pending:
            self._visits += 1
            state = pending.pop()
            skips = list(automaton.skips[state])
            for node, after in automaton.terminals[state]:
                self._visits += 1
                if isinstance(node, TokenSet):
                    tokens.append((node, after))
                elif summary := self._summary(node):
                    lexemes += [(node, summary, after)] if summary.first else []
                    skips += [after] if summary.nullable else []
            pending += (new := set(skips) - reached)
            reached |= new
        if not (tokens or lexemes or _Automaton.END in reached):
            raise ValueError("a rule only ever begins with itself, so no text matches it")
        return tokens, lexemes


_Expected = tuple[Node, _RegularPart, int]
_TOKEN_OR_TEXT = "a negated token cannot stand where text may stand too, unless it has a * or a +"


class _Automaton:
    """Approximates the order in which terminals can come, as a finite automaton.

    It allows too much, which is safe: it forgets counts, and a rule may return to any caller.
    """

    START, END = 0, 1

    def __init__(self, rules: Rules, lexemes: Lexemes) -> None:
        self.skips: dict[int, list[int]] = defaultdict(list)
        self.terminals: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        states, entries = count(2), {"root": (self.START, self.END)}
        pending = [(rules["root"], self.START, self.END)]
        while pending:
            node, before, after = pending.pop()
            if isinstance(node, TokenSet) or node in lexemes:
                self.terminals[before].append((node, after))
            elif isinstance(node, RuleRef):
                if node.name not in entries:
                    entries[node.name] = next(states), next(states)
                    pending.append((rules[node.name], *entries[node.name]))
                start, end = entries[node.name]
                self.skips[before].append(start)
                self.skips[end].append(after)
            elif isinstance(node, Repeat):
                start, end = next(states), next(states)
                pending.append((node.item, start, end))
                self.skips[before] += [start] if node.least else [start, after]
                self.skips[end] += [after] if node.most == 1 else [after, start]
            elif isinstance(node, Alternatives):
                pending += ((item, before, after) for item in lexemes.parts(node))
            else:
                for item in lexemes.parts(node):
                    pending.append((item, before, before := next(states)))
                self.skips[before].append(after)


def _overlapping(lexemes: list[_Expected]) -> Iterable[list[_Expected]]:
    """Group lexemes so that any two that can begin with the same character are together."""
    groups: dict[int, list[_Expected]] = defaultdict(list)
    for lexeme in lexemes:
        groups[lexeme[1].first].append(lexeme)
    joined: dict[int, list[_Expected]] = {}
    taken = 0
    for first, group in groups.items():
        for other in [other for other in joined if other & first] if first & taken else ():
            first, group = first | other, joined.pop(other) + group
        joined[first], taken = group, taken | first
    return joined.values()


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)
