"""Turns a reply into text one token at a time, and finds its stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby

from outrider.core.options import NO_OPTIONS, Options
from outrider.text.marks import NO_MARKS, Marks
from outrider.text.tokenizer import Tokenizer


class StopStrings:
    """Indexed by first character, so that a long list costs a token little more than a short."""

    def __init__(self, strings: Iterable[str]) -> None:
        grouped = groupby(sorted(strings), key=lambda string: string[0])
        self._by_initial = {initial: tuple(group) for initial, group in grouped}

    def first_in(self, text: str) -> tuple[int, str] | None:
        """Where the earliest begins, and which it is."""
        for start, initial in enumerate(text if self._by_initial else ""):
            if text.startswith(stops := self._by_initial.get(initial, ()), start):
                return start, next(stop for stop in stops if text.startswith(stop, start))
        return None

    def safe_length(self, text: str) -> int:
        """How much of the text cannot turn out to begin one."""
        for start, initial in enumerate(text if self._by_initial else ""):
            if stops := self._by_initial.get(initial):
                following = bisect_right(stops, tail := text[start:])
                if following < len(stops) and stops[following].startswith(tail):
                    return start
        return len(text)


class Detokenizer:
    """Holds back half characters, and text that may yet turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: StopStrings,
        options: Options = NO_OPTIONS,
        marks: Marks = NO_MARKS,
    ) -> None:
        self.stop_string: str | None = None
        self._pieces, self._stops = tokenizer.pieces, stops
        self._hidden = () if options.keep_special_tokens else tokenizer.special
        self._keeps_stop_string = options.keep_stop_string
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._marks, self._in_header = marks, False
        self._held, self._first_header = "", marks.first_header

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to show."""
        if sign := self._marks.signs.get(token):
            self._in_header, self._first_header = token in self._marks.heading, ""
            return self.flush() + sign
        if token in self._hidden:
            return ""
        text = self._held + self._utf8.decode(self._pieces[token])
        if opening := self._first_header:
            if text != opening and opening.startswith(text):  # too early to tell
                self._held = text
                return ""
            self._in_header, self._first_header = text.startswith(opening), ""
        if may_stop and not self._in_header and (found := self._stops.first_in(text)):
            (start, self.stop_string), self._held = found, ""
            return text[: start + len(self.stop_string) * self._keeps_stop_string]
        safe = self._stops.safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def end_at(self, token: int) -> str:
        """The rest of the text, when this token ends the reply. It may spell a stop string."""
        text, spelled = self.flush(), self._pieces[token].decode(errors="replace")
        if self._stops.first_in(spelled) == (0, spelled):
            self.stop_string = spelled
            return text + spelled * self._keeps_stop_string
        return text

    def flush(self) -> str:
        """What is still held when the reply ends."""
        held, self._held = self._held, ""
        return "" if self.stop_string else held + self._utf8.decode(b"", final=True)
