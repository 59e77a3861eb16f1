"""The building blocks of the streaming parsers. Each is a generator that yields to wait for text.

A parser decides only on text that it has seen in full, so its result is the same for any split.
"""

import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

from outrider.structured_output.source import literal
from outrider.text.control_tokens import ANY_SENTINEL

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
PartKind = Literal["text", "reasoning", "call", "arguments"]
Sink = Callable[[str], None]

_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class ReplyPart(NamedTuple):
    """A piece of a parsed reply. A "call" holds a tool's name, and its "arguments" follow it."""

    kind: PartKind
    text: str


class Scanner:
    """Holds a reply's `unread` text and its parsed `parts`. Once `ended`, no more text comes."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.parts: list[ReplyPart] = []
        self.last_call_complete = False

    def sink(self, kind: PartKind) -> Sink:
        """Return a function that emits text of this kind, less any misplaced control token."""

        def write(text: str) -> None:
            if text := ANY_SENTINEL.sub("", text):
                self.parts.append(ReplyPart(kind, text))

        return write

    def begin_call(self, name: str) -> None:
        self.last_call_complete = False
        self.parts.append(ReplyPart("call", name))

    def accept(self, expected: str, after_space: bool = True) -> Parsing[bool]:
        """Consume `expected` if it comes next, and return whether it did."""
        while True:
            rest = self.unread.lstrip() if after_space else self.unread
            if rest.startswith(expected):
                self.unread = rest[len(expected) :]
                return True
            if self.ended or not expected.startswith(rest):
                return False
            yield

    def read_character(self) -> Parsing[str]:
        """Consume and return one character, or the empty string at the end of the reply."""
        while not (self.ended or self.unread):
            yield
        first, self.unread = self.unread[:1], self.unread[1:]
        return first

    def skip_space(self) -> Parsing[None]:
        while not (self.ended or self.unread.strip()):
            yield
        self.unread = self.unread.lstrip()

    def stream_until(
        self, marker: str, sink: Sink, trim: bool = False, expected: bool = False
    ) -> Parsing[bool]:
        """Stream the text before `marker` to `sink`, consume the marker, and return if it came.

        `trim` drops the white space before the marker. If the marker is `expected`, a reply that
        ends in a prefix of it was cut off there, and that prefix is dropped.
        """
        while True:
            before, found, after = self.unread.partition(marker)
            if not found and (expected or not self.ended):
                begun = next(n for n in range(len(marker), -1, -1) if before.endswith(marker[:n]))
                before = before[: len(before) - begun]
            if trim and (found or expected or not self.ended):
                before = before.rstrip()
            sink(before)
            if found or self.ended:
                self.unread = after
                return bool(found)
            self.unread = self.unread[len(before) :]
            yield

    def read_until(self, marker: str) -> Parsing[str | None]:
        """Consume and return the text before `marker`, or None if the reply ends first."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.stream_until(marker, pieces.append)) else None

    def stream_json_call(self, name: str) -> Parsing[None]:
        """Emit a call of the tool `name`, with the JSON object that comes next as its arguments."""
        self.begin_call(name)
        sink, depth, in_string = self.sink("arguments"), 0, False
        while True:
            safe = len(self.unread)
            for symbol in _JSON_SYNTAX.finditer(self.unread):
                if symbol[0] == "\\" and not self.ended:  # What it escapes is still to come.
                    safe -= 1
                elif symbol[0] == '"':
                    in_string = not in_string
                elif symbol[0] in "{}" and not in_string:
                    depth += 1 if symbol[0] == "{" else -1
                    if not depth:
                        self.stream(symbol.end(), sink)
                        self.last_call_complete = True
                        return
            self.stream(safe, sink)
            if self.ended:
                return
            yield

    def stream_tagged_arguments(
        self,
        around_key: tuple[str, str],
        stream_value: Callable[[str, Sink], Parsing[bool]],
        end_tag: str,
    ) -> Parsing[None]:
        """Emit as a JSON object the keys and values that come before a call's `end_tag`."""
        write, separator = self.sink("arguments"), ""
        write("{")
        while (yield from self.accept(around_key[0])):
            if (key := (yield from self.read_until(around_key[1]))) is None:
                return
            write(f"{separator}{literal(key)}: ")
            if not (yield from stream_value(key, write)):
                return
            separator = ", "
        if (yield from self.accept(end_tag)):
            write("}")
            self.last_call_complete = True

    def stream(self, length: int, sink: Sink) -> None:
        sink(self.unread[:length])
        self.unread = self.unread[length:]
