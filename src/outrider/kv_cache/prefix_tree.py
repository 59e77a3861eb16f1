"""Which page holds which tokens: a tree of pages for each scope, in which a path is a text."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS

Tokens = tuple[int, ...]


class Root(NamedTuple):
    """What the first page of every text in one scope follows.

    LongRoPE's `short` factors give a text other keys and values, and so a tree of its own.
    """

    scope: str | None
    short: bool = False


Parent = int | Root


class PrefixTree:
    """A page is filed under the page before it and under keys, so no hash can collide.

    A key is the text from the page's start to a boundary of the sequence that published it, and
    only a text with that whole key finds the page. A full page's longest key may reach past its
    end. So two texts that differ before a boundary share no page since their last common one,
    and not even the number of pages in use tells how alike they are. Only a full page has children.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[Parent, Tokens], list[int]] = {}
        self._places: dict[int, tuple[Parent, list[Tokens]]] = {}
        self._key_lengths: dict[Parent, Counter[int]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def child(self, parent: Parent, key: Tokens) -> int | None:
        """Of several pages with that key, the latest."""
        pages = self._pages.get((parent, key))
        return pages[-1] if pages else None

    def best_child(
        self, parent: Parent, tokens: Sequence[int], start: int
    ) -> tuple[int, int] | None:
        """The page with the longest key that the text has at `start`, and the tokens it serves."""
        for length in sorted(self._key_lengths.get(parent, ()), reverse=True):
            if start + length <= len(tokens):
                page = self.child(parent, tuple(tokens[start : start + length]))
                if page is not None:
                    return page, min(length, PAGE_TOKENS)
        return None

    def add(self, parent: Parent, keys: Sequence[Tokens], page: int) -> list[int]:
        """File a page under more keys. Returns the partial pages that it makes needless."""
        _, own = self._places.setdefault(page, (parent, []))
        lengths, displaced = self._key_lengths.setdefault(parent, Counter()), []
        for key in [key for key in keys if key not in own]:
            self._pages.setdefault((parent, key), []).append(page)
            lengths[len(key)] += 1
            own.append(key)
        for key in keys:
            oldest = self._pages[parent, key][0]
            if oldest != page and all(each in own for each in self._places[oldest][1]):
                self.remove(oldest)
                displaced.append(oldest)
        return displaced

    def remove(self, page: int) -> None:
        assert page not in self._key_lengths, "a page outlives those that follow it"
        parent, keys = self._places.pop(page)
        lengths = self._key_lengths[parent]
        for key in keys:
            self._pages[parent, key].remove(page)
            if not self._pages[parent, key]:
                del self._pages[parent, key]
            lengths[len(key)] -= 1
            if not lengths[len(key)]:
                del lengths[len(key)]
        if not lengths:
            del self._key_lengths[parent]
