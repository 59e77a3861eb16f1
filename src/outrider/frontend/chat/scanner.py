"""Reads text that arrives in pieces. Each reading is a generator, which yields to wait for more.

A reading decides only on what it has seen in full, so the result is the same for any split.
"""

import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

from outrider.text.marks import ANY_SIGN

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
PartKind = Literal["text", "reasoning", "call", "arguments"]
Sink = Callable[[str], None]

_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class ReplyPart(NamedTuple):
    """A "call" has a tool's name as its text, and is followed by pieces of its "arguments"."""

    kind: PartKind
    text: str


class Scanner:
    """`unread` has arrived, and after `ended` nothing more will."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.parts: list[ReplyPart] = []
        self.ends_in_whole_call = False

    def sink(self, kind: PartKind) -> Sink:
        """It drops any mark that a model has put out of place."""

        def write(text: str) -> None:
            if text := ANY_SIGN.sub("", text):
                self.parts.append(ReplyPart(kind, text))

        return write

    def begin_call(self, name: str) -> None:
        self.ends_in_whole_call = False
        self.parts.append(ReplyPart("call", name))

    def takes(self, expected: str, after_space: bool = True) -> Reading[bool]:
        """Reads `expected` if it comes next, and otherwise nothing."""
        while True:
            rest = self.unread.lstrip() if after_space else self.unread
            if rest.startswith(expected):
                self.unread = rest[len(expected) :]
                return True
            if self.ended or not expected.startswith(rest):
                return False
            yield

    def character(self) -> Reading[str]:
        """Empty at the end."""
        while not (self.ended or self.unread):
            yield
        first, self.unread = self.unread[:1], self.unread[1:]
        return first

    def skip_space(self) -> Reading[None]:
        while not (self.ended or self.unread.strip()):
            yield
        self.unread = self.unread.lstrip()

    def until(
        self, marker: str, sink: Sink, trim: bool = False, due: bool = False
    ) -> Reading[bool]:
        """Passes on what comes before `marker`, with `trim` less the space just before it.

        If it is `due`, then text that ends in its beginning has been cut off inside it.
        """
        while True:
            before, found, after = self.unread.partition(marker)
            if not found and (due or not self.ended):
                begun = next(n for n in range(len(marker), -1, -1) if before.endswith(marker[:n]))
                before = before[: len(before) - begun]
            if trim and (found or due or not self.ended):
                before = before.rstrip()
            sink(before)
            if found or self.ended:
                self.unread = after
                return bool(found)
            self.unread = self.unread[len(before) :]
            yield

    def word_until(self, marker: str) -> Reading[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(marker, pieces.append)) else None

    def json_object(self, sink: Sink) -> Reading[bool]:
        """Passes on one object, and says whether it came to its end."""
        depth, in_string = 0, False
        while True:
            safe = len(self.unread)
            for symbol in _JSON_SYNTAX.finditer(self.unread):
                if symbol[0] == "\\" and not self.ended:  # what it escapes is still to come
                    safe -= 1
                elif symbol[0] == '"':
                    in_string = not in_string
                elif symbol[0] in "{}" and not in_string:
                    depth += 1 if symbol[0] == "{" else -1
                    if not depth:
                        self._pass_on(symbol.end(), sink)
                        return True
            self._pass_on(safe, sink)
            if self.ended:
                return False
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            self._pass_on(len(self.unread), sink)
            yield

    def _pass_on(self, length: int, sink: Sink) -> None:
        sink(self.unread[:length])
        self.unread = self.unread[length:]
