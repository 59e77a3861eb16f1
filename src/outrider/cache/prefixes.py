"""Which page holds which tokens: a tree of pages for each scope, in which a path is a text."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

Tokens = tuple[int, ...]


class Root(NamedTuple):
    """What the first page of every text in one scope follows."""

    scope: str | None


Parent = int | Root


class PrefixTree:
    """A page is filed under the page before it and its own tokens, so no hash can collide.

    Only a full page has children. No page's tokens are the beginning of a sibling's.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[Parent, Tokens], int] = {}
        self._places: dict[int, tuple[Parent, Tokens]] = {}
        self._sorted_children: dict[Parent, list[Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def child(self, parent: Parent, tokens: Tokens) -> int | None:
        return self._pages.get((parent, tokens))

    def nearest_child(self, parent: Parent, tokens: Tokens) -> tuple[int, int] | None:
        """The page that shares the longest beginning with `tokens`, and that length."""
        children = self._sorted_children.get(parent, [])
        place = bisect_left(children, tokens)
        neighbours = children[max(place - 1, 0) : place + 1]
        length, best = max(((_common(tokens, each), each) for each in neighbours), default=(0, ()))
        return (self._pages[parent, best], length) if length else None

    def add(self, parent: Parent, tokens: Tokens, page: int) -> int | None:
        """File a page that no sibling covers. Returns the shorter one that it displaces, if any."""
        children = self._sorted_children.setdefault(parent, [])
        place, displaced = bisect_left(children, tokens), None
        if place and _common(tokens, shorter := children[place - 1]) == len(shorter):
            displaced, children[place - 1] = self._pages.pop((parent, shorter)), tokens
            del self._places[displaced]
        else:
            children.insert(place, tokens)
        self._pages[parent, tokens], self._places[page] = page, (parent, tokens)
        return displaced

    def remove(self, page: int) -> None:
        assert page not in self._sorted_children, "a page outlives those that follow it"
        parent, tokens = self._places.pop(page)
        del self._pages[parent, tokens]
        children = self._sorted_children[parent]
        del children[bisect_left(children, tokens)]
        if not children:
            del self._sorted_children[parent]


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
