"""`<|channel>thought ... <channel|>` before the answer: Gemma 4."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from outrider.frontend.chat.reasoning_parsers.base import Bounds, Framing, Reasoning
from outrider.frontend.chat.rules import Rules, token
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.structured_output.source import literal
from outrider.text.marks import GEMMA_MARKS, SIGNS, THOUGHT_CLOSE, THOUGHT_OPEN, Marks

if TYPE_CHECKING:
    from outrider.frontend.chat.shape import ReplyShape

_NAME = "thought\n"
_OPEN, _CLOSE = SIGNS[THOUGHT_OPEN], SIGNS[THOUGHT_CLOSE]


class ThoughtChannel(Framing):
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._open, self._close = token(tokens[THOUGHT_OPEN]), token(tokens[THOUGHT_CLOSE])
        self.marks = Marks({tokens[mark]: SIGNS[mark] for mark in GEMMA_MARKS if mark in tokens})

    def reasoning(self, prompt: str, reply_so_far: str | None) -> Reasoning:
        if prompt.endswith(THOUGHT_OPEN + _NAME):
            return "begun"
        return "never" if reply_so_far or prompt.endswith(THOUGHT_CLOSE) else "possible"

    def bounds(self, shape: "ReplyShape") -> Bounds:
        return Bounds(_OPEN + _NAME, _CLOSE, _CLOSE)

    def define(self, rules: Rules, shape: "ReplyShape") -> None:
        shape.define_answer(rules)
        thought = f"ANY_TEXT {self._close}"
        first = {"possible": f"({self._open} {literal(_NAME)} {thought})?", "begun": thought}
        rules.add("start", f"{first.get(shape.reasoning, '')} answer")

    def read(self, scanner: Scanner, shape: "ReplyShape") -> Reading[None]:
        if shape.reasoning == "begun" or (yield from scanner.takes(_OPEN)):
            yield from _read_thought(scanner, named=shape.reasoning != "begun")
        yield from shape.read_calls(scanner)
        # Where no grammar stops it, the model may fall to thinking again.
        while (yield from scanner.until(_OPEN, scanner.sink("text"))):
            yield from _read_thought(scanner, named=True)


def _read_thought(scanner: Scanner, named: bool) -> Reading[None]:
    name_is_missing = named and not (yield from scanner.takes(_NAME.strip(), after_space=False))
    if name_is_missing and _NAME.startswith(scanner.unread):  # the reply was cut off inside it
        scanner.unread = ""
    yield from scanner.skip_space()
    yield from scanner.until(_CLOSE, scanner.sink("reasoning"), trim=True)
