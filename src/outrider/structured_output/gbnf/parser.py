"""Parses GBNF as llama.cpp does.

It also takes what is unambiguous though llama.cpp refuses it: underscores in names, left recursion,
a line that begins with `|`, and a byte order mark.
"""

import re
from collections.abc import Sequence
from typing import NoReturn

from outrider.structured_output.gbnf import tree
from outrider.structured_output.gbnf.tree import LAST_CHARACTER, SURROGATES, Node, Rules

MAX_NESTING = 100

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_COUNT = re.compile(r"[0-9]{1,9}")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_TOKEN_TEXT = re.compile(r"<[^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-'}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(source: str, pieces: Sequence[bytes]) -> Rules:
    """Return the rules that `root` uses. A ValueError gives the line and column of a fault."""
    rules = _GbnfParser(source.removeprefix("\ufeff"), pieces).rules()
    uses = {
        name: [node.name for node in tree.walk([body]) if isinstance(node, tree.RuleRef)]
        for name, body in rules.items()
    }
    for name in ("root", *(name for names in uses.values() for name in names)):
        if name not in rules:
            raise ValueError(f"the rule {name} is missing")
    used, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in used:
            used[name] = rules[name]
            pending += uses[name]
    return used


class _GbnfParser:
    def __init__(self, source: str, pieces: Sequence[bytes]) -> None:
        self._source, self._pieces = source, pieces
        self._position = 0

    def rules(self) -> Rules:
        rules = {}
        self._match(_SPACE_AND_LINES)
        while self._peek():
            name = self._match(_NAME) or self._fail("expected the name of a rule")
            self._match(_SPACE)
            self._expect("::=")
            self._match(_SPACE_AND_LINES)
            rules[name] = self._alternatives(depth=0)  # A later definition replaces an earlier one.
            if self._peek() not in ("", "\r", "\n"):
                self._fail("expected the end of the line")
            self._match(_SPACE_AND_LINES)
        return rules

    def _alternatives(self, depth: int) -> Node:
        alternatives = []
        while True:
            alternatives.append(self._sequence(depth))
            end = self._position
            self._match(_SPACE_AND_LINES)
            if not self._take("|"):
                self._position = end
                return tree.choice(alternatives)
            self._match(_SPACE_AND_LINES)

    def _sequence(self, depth: int) -> Node:
        """Parse a sequence, which outside parentheses ends with its line."""
        space = _SPACE_AND_LINES if depth else _SPACE
        items = []
        while (item := self._item(depth)) is not None:
            self._match(space)
            while bounds := self._bounds():
                item = tree.Repeat(item, *bounds) if bounds[1] != 0 else tree.Concatenation([])
                self._match(space)
            items.append(item)
        return tree.sequence(items)

    def _item(self, depth: int) -> Node | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("."):
            return tree.any_character()
        if self._peek() in ("<", "!"):
            negated = self._take("!")
            return tree.TokenSet(self._token_ids(), negated)
        if self._take("("):
            if depth == MAX_NESTING:
                self._fail(f"parentheses are nested deeper than the limit of {MAX_NESTING}")
            self._match(_SPACE_AND_LINES)
            group = self._alternatives(depth + 1)
            self._expect(")")
            return group
        name = self._match(_NAME)
        return tree.RuleRef(name) if name else None

    def _bounds(self) -> tuple[int, int | None] | None:
        for sign, bounds in _REPEATS.items():
            if self._take(sign):
                return bounds
        if not self._take("{"):
            return None
        least = most = self._count()
        if least is None:
            self._fail("expected a number")
        if self._take(","):
            most = self._count()
        if most is not None and most < least:
            self._fail("the upper bound is below the lower one")
        self._expect("}")
        return least, most

    def _count(self) -> int | None:
        self._match(_SPACE_AND_LINES)
        digits = self._match(_COUNT)
        self._match(_SPACE_AND_LINES)
        return int(digits) if digits else None

    def _literal(self) -> Node:
        parts = []
        while not self._take('"'):
            parts.append(self._match(_PLAIN_TEXT) or chr(self._code_point(LAST_CHARACTER)))
        text = "".join(parts)
        if re.search(r"[\ud800-\udfff]", text):
            self._fail("a surrogate is no character: write the code point as \\UXXXXXXXX")
        if len(text) > 1:
            return tree.Text(text)
        return tree.character(text) if text else tree.Concatenation([])

    def _class(self) -> Node:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._code_point()
            if not self._source.startswith("-]", self._position) and self._take("-"):
                high = self._code_point()
            ranges.append((low, min(high, LAST_CHARACTER)))
        if not ranges:  # llama.cpp reads `[]` and `[^]` as the empty text.
            return tree.Concatenation([])
        ranges = [(low, high) for low, high in ranges if low <= high]
        excluded = ranges if negated else tree.complement(ranges, LAST_CHARACTER)
        allowed = tree.complement([*excluded, SURROGATES], LAST_CHARACTER)
        return tree.CharClass(allowed or self._fail("this class matches no character"))

    def _code_point(self, last: int = 0xFFFFFFFF) -> int:
        if escape := self._match(_HEX_ESCAPE):
            code_point = int(escape[2:], 16)
            return code_point if code_point <= last else self._fail(f"{escape} is no character")
        escaped = self._take("\\")
        character = self._peek() or self._fail("a quote or a bracket is not closed")
        if escaped:
            character = _ESCAPES.get(character) or self._fail(f"\\{character} is no valid escape")
        self._position += 1
        return ord(character)

    def _token_ids(self) -> tree.Ranges:
        if not self._take("<["):
            text = self._match(_TOKEN_TEXT) or self._fail("expected a token, as <text> or <[id]>")
            piece = text.encode(errors="replace")
            if piece not in self._pieces:
                self._fail(f"{text[:40]} is not one token of this model")
            return ((self._pieces.index(piece),) * 2,)
        ranges: list[tuple[int, int]] = []
        while not ranges or self._take(","):
            low = self._token_id(least=0)
            ranges.append((low, self._token_id(least=low) if self._take("-") else low))
        self._expect("]>")
        return tree.merged(ranges, len(self._pieces) - 1)

    def _token_id(self, least: int) -> int:
        digits = self._match(_COUNT)
        if not digits or not least <= int(digits) < len(self._pieces):
            self._fail(f"expected a token id from {least} to {len(self._pieces) - 1}")
        return int(digits)

    def _peek(self) -> str:
        return self._source[self._position : self._position + 1]

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._position)
        self._position += len(text) if found else 0
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected {text}")

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._source, self._position)
        self._position = found.end() if found else self._position
        return found[0] if found else ""

    def _fail(self, reason: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        column = self._position - self._source.rfind("\n", 0, self._position)
        raise ValueError(f"line {line}, column {column}: {reason}")
