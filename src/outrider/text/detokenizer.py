"""Turns a reply into text one token at a time, and finds its stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence

from outrider.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back half characters, and text that may yet turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = sorted(stop_strings)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to show."""
        if token in self._tokenizer.special:
            return ""
        text = self._held + self._utf8.decode(self._tokenizer.pieces[token])
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and may_stop:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What is still held when the reply ends."""
        return "" if self.stopped else self._held + self._utf8.decode(b"", final=True)

    def _safe_length(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            tail = text[start:]
            following = bisect_right(self._stops, tail)
            if following < len(self._stops) and self._stops[following].startswith(tail):
                return start
        return len(text)
