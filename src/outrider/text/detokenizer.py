"""Turns a reply into text one token at a time, and finds its stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from outrider.api.options import NO_OPTIONS, Options
from outrider.text.control_tokens import ANY_SENTINEL, NO_CONTROL_TOKENS, ControlTokens
from outrider.text.tokenizer import Tokenizer


class StopStrings:
    """Finds stop strings, indexed by first and last character so that a long list is cheap."""

    def __init__(self, strings: Iterable[str]) -> None:
        ordered = sorted(string for string in strings if not ANY_SENTINEL.search(string))
        self._by_first, self._by_last = _grouped(ordered, 0), _grouped(ordered, -1)

    def __bool__(self) -> bool:
        return bool(self._by_first)

    def matches(self, text: str, searched: int) -> Iterator[tuple[int, str]]:
        """Yield the start and text of each match that ends past the `searched` characters."""
        for end, last in enumerate(text[searched:], searched + 1):
            if text.endswith(stops := self._by_last.get(last, ()), 0, end):
                yield from ((end - len(s), s) for s in stops if text.endswith(s, 0, end))

    def safe_length(self, text: str) -> int:
        """Return how much of the text cannot turn out to begin a stop string."""
        for start, first in enumerate(text):
            if stops := self._by_first.get(first):
                following = bisect_right(stops, tail := text[start:])
                if following < len(stops) and stops[following].startswith(tail):
                    return start
        return len(text)


def _grouped(strings: Iterable[str], index: int) -> dict[str, tuple[str, ...]]:
    key = itemgetter(index)
    return {each: tuple(group) for each, group in groupby(sorted(strings, key=key), key)}


class _HiddenToken(NamedTuple):
    """A token whose name the reply's text does not show.

    Attributes:
        overlap: How much of the name's beginning or end a stop string must cover to count.
        sentinel: What stands for the token in the text, if it is a control token.
    """

    name: str = ""
    overlap: int = 0
    sentinel: str = ""


# With two characters, "<|" stops at a special token, but "<", "|" and "start" never do.
_MIN_OVERLAP = 2
_NO_TOKEN = _HiddenToken()


class Detokenizer:
    """Decodes incrementally, holding back partial characters and possible stop strings.

    Stop strings are searched for twice: in the text as it is shown, and in the text with its
    special tokens spelled out, so that they also find tokens that the reply leaves out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: StopStrings,
        options: Options = NO_OPTIONS,
        control_tokens: ControlTokens = NO_CONTROL_TOKENS,
    ) -> None:
        self.stop_string: str | None = None
        self._pieces, self._stops = tokenizer.pieces, stops
        self._hidden = () if options.keep_special_tokens else tokenizer.special
        self._keeps_stop_string = options.keep_stop_string
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._control_tokens, self._in_header = control_tokens, False
        # The reply's first characters wait here until they show whether they continue a header.
        self._opening, self._first_header = "", control_tokens.first_header
        self._held = ""
        # The end of the spelled-out text, and the place in `_held` of each of its characters.
        self._spelled, self._places = "", list[int]()
        # A match in `_spelled` that begins at or before this index covers a special token.
        self._last_special = -1

    def push(self, token: int, may_stop: bool = True) -> str:
        """Return the text that this token makes safe to show."""
        if sentinel := self._control_tokens.sentinels.get(token):
            # Every reply has control tokens, so a stop string must spell one in full to match it.
            name = self._name(token)
            control = _HiddenToken(name, len(name), sentinel)
            text = self._append(self._unfinished(), may_stop, control)
            self._in_header = token in self._control_tokens.header_starts
            return text
        if token in self._hidden:
            name = self._name(token)
            special = _HiddenToken(name, min(len(name), _MIN_OVERLAP))
            return self._append(self._take_opening(), may_stop, special)
        text = self._utf8.decode(self._pieces[token])
        if header := self._first_header:
            self._opening += text
            if self._opening != header and header.startswith(self._opening):
                return ""
            self._in_header, text = self._opening.startswith(header), self._take_opening()
        return self._append(text, may_stop)

    def end_at(self, token: int) -> str:
        """Return the rest of the text when this token ends the reply, or a stop string with it."""
        name = self._name(token)
        return self._append(self._unfinished(), True, _HiddenToken(name, len(name))) + self.flush()

    def flush(self) -> str:
        """Return what is still held when the reply ends."""
        held, self._held = self._held, ""
        return "" if self.stop_string else held + self._unfinished()

    def _name(self, token: int) -> str:
        return self._pieces[token].decode(errors="replace")

    def _take_opening(self) -> str:
        opening, self._opening, self._first_header = self._opening, "", ""
        return opening

    def _unfinished(self) -> str:
        return self._take_opening() + self._utf8.decode(b"", final=True)

    def _append(self, text: str, may_stop: bool, special: _HiddenToken = _NO_TOKEN) -> str:
        """Add text and then a special token, and return what can now be shown."""
        if not self._stops:
            return text + special.sentinel
        shown, spelled = len(self._held), len(self._spelled)
        self._held += text + special.sentinel
        self._spelled += text + special.name
        self._places += [*range(shown, shown + len(text)), *[shown + len(text)] * len(special.name)]
        found = [] if self._in_header else list(self._stops.matches(self._held, shown))
        if special.name or self._last_special >= 0:
            found += self._matches_with_special_tokens(spelled, special)
        if may_stop and found:
            start, self.stop_string = min(found)
            return self._held[:start] + self.stop_string * self._keeps_stop_string
        if special.name:
            self._last_special = len(self._spelled) - special.overlap
        return self._release()

    def _matches_with_special_tokens(
        self, searched: int, newest: _HiddenToken
    ) -> Iterator[tuple[int, str]]:
        newest_start = len(self._spelled) - len(newest.name)
        for start, stop in self._stops.matches(self._spelled, searched):
            covers_newest = start <= newest_start <= start + len(stop) - newest.overlap
            if start <= self._last_special or (newest.name and covers_newest):
                yield self._places[start], stop

    def _release(self) -> str:
        """Return the held text that can begin no stop string, as shown or as spelled out."""
        passed = self._stops.safe_length(self._spelled)
        self._spelled, places = self._spelled[passed:], self._places[passed:]
        self._last_special -= passed
        safe = min([self._stops.safe_length(self._held), *places[:1]])
        self._places = [place - safe for place in places] if safe else places
        text, self._held = self._held[:safe], self._held[safe:]
        return text
