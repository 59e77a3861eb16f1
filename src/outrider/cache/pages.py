"""Pages of keys and values, and the sequences that hold them."""

import heapq
from collections.abc import Callable, Collection

from outrider.core.arrays import ceil_div
from outrider.core.batch import PAGE_TOKENS


class PagePool:
    """Hands out the lowest free page first, which keeps the memory in use compact."""

    def __init__(self, size: int, on_free: Callable[[Collection[int]], None]) -> None:
        self.size = size
        self._on_free = on_free
        self._never_used = 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - self._never_used + len(self._returned)

    def take(self) -> int:
        assert self.free
        if self._returned:
            return heapq.heappop(self._returned)
        self._never_used += 1
        return self._never_used - 1

    def give_back(self, pages: Collection[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)
        self._on_free(pages)


class SequenceState:
    """One sequence's state in one model: `length` tokens are computed, and `pages` hold them."""

    def __init__(self, pool: PagePool) -> None:
        self.length = 0
        self.pages: list[int] = []
        self._pool = pool

    @property
    def room(self) -> int:
        """The greatest length that could be reserved now."""
        return (len(self.pages) + self._pool.free) * PAGE_TOKENS

    def reserve(self, length: int) -> bool:
        """Hold pages for `length` tokens, or take none and say so."""
        if length > self.room:
            return False
        self.pages += [
            self._pool.take() for _ in range(ceil_div(length, PAGE_TOKENS) - len(self.pages))
        ]
        return True

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on. Their pages stay reserved, to be written again."""
        assert 0 <= length <= self.length
        self.length = length

    def shrink(self, length: int) -> None:
        """Give back the pages that `length` tokens do not need."""
        assert length >= self.length
        kept = ceil_div(length, PAGE_TOKENS)
        self.pages, spare = self.pages[:kept], self.pages[kept:]
        self._pool.give_back(spare)

    def release(self) -> None:
        self.rewind(0)
        self.shrink(0)
