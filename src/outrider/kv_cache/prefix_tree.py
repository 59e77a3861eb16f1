"""The prefix cache: a radix tree of pages for each scope, in which a path spells a prefix."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS

Tokens = tuple[int, ...]


class Root(NamedTuple):
    """The parent of every sequence's first page in one scope, which is a cache salt.

    LongRoPE's `short` factors give the same tokens other keys and values, and so another tree.
    """

    scope: str | None
    short: bool = False


Parent = int | Root


class PrefixTree:
    """Finds a page by its parent page and by the tokens themselves, so no hash can collide.

    A key is the text from the page's start to a boundary of the sequence that published it, and
    only a text with that whole key finds the page. A full page's longest key may reach past its
    end. So two texts that differ before a boundary share no page since their last common one,
    and not even the number of pages in use tells how alike they are. Only a full page has children.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[Parent, Tokens], list[int]] = {}
        self._entries: dict[int, tuple[Parent, list[Tokens]]] = {}
        self._key_lengths: dict[Parent, Counter[int]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def child(self, parent: Parent, key: Tokens) -> int | None:
        """Return the page that was last added under this parent and key."""
        pages = self._pages.get((parent, key))
        return pages[-1] if pages else None

    def best_child(
        self, parent: Parent, tokens: Sequence[int], start: int
    ) -> tuple[int, int] | None:
        """Return the child with the longest key at `tokens[start:]`, and its tokens that match."""
        for length in sorted(self._key_lengths.get(parent, ()), reverse=True):
            if start + length <= len(tokens):
                page = self.child(parent, tuple(tokens[start : start + length]))
                if page is not None:
                    return page, min(length, PAGE_TOKENS)
        return None

    def add(self, parent: Parent, keys: Sequence[Tokens], page: int) -> list[int]:
        """Add keys for a page. Remove and return the partial pages that it makes redundant."""
        _, own = self._entries.setdefault(page, (parent, []))
        lengths, displaced = self._key_lengths.setdefault(parent, Counter()), []
        for key in [key for key in keys if key not in own]:
            self._pages.setdefault((parent, key), []).append(page)
            lengths[len(key)] += 1
            own.append(key)
        for key in keys:
            oldest = self._pages[parent, key][0]
            if oldest != page and all(each in own for each in self._entries[oldest][1]):
                self.remove(oldest)
                displaced.append(oldest)
        return displaced

    def remove(self, page: int) -> None:
        assert page not in self._key_lengths, "a page must outlive its children"
        parent, keys = self._entries.pop(page)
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
