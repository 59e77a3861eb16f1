"""The pool of pages. Each is free, held by sequences, or idle: kept for a text that may return."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import Protocol

from outrider.kv_cache.prefix_tree import Parent, PrefixTree, Tokens


class PageMemory(Protocol):
    def copy_page(self, source: int, destination: int) -> None: ...

    def discard_pages(self, pages: Collection[int]) -> None: ...


class PagePool:
    """Hands out the lowest free page first, which keeps the memory in use compact.

    With none free, or more than `most_idle` idle, the page that has been idle longest goes.
    Whoever holds a page holds those before it, and lets go of the last first, so that is a leaf.
    """

    def __init__(self, size: int, most_idle: int, memory: PageMemory) -> None:
        self.size = size
        self.prefixes = PrefixTree()
        self.memory = memory
        self._most_idle = most_idle
        self._never_used = 0
        self._returned: list[int] = []
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        """The pages that nobody holds, idle ones included."""
        return self.size - len(self._holders)

    @property
    def held_share(self) -> float:
        """Of whatever runs out first."""
        return len(self._holders) / self.size

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def take(self) -> int:
        assert self.free
        if self._returned:
            page = heapq.heappop(self._returned)
        elif self._never_used < self.size:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            page = self._evict()
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Share a published page."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def touch(self, page: int) -> None:
        """It has been wanted again, by somebody who holds the pages before it."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def publish(self, parent: Parent, keys: Sequence[Tokens], page: int) -> None:
        for displaced in self.prefixes.add(parent, keys, page):
            if displaced in self._idle:
                del self._idle[displaced]
                self._free([displaced])

    def give_back(self, pages: Sequence[int]) -> None:
        """`pages` are in the order of their text."""
        unwanted = []
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self.prefixes:
                    self._idle[page] = None
                else:
                    unwanted.append(page)
        unwanted += [self._evict() for _ in range(len(self._idle) - self._most_idle)]
        self._free(unwanted)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self.prefixes.remove(page)
        self._forget(page)
        return page

    def _free(self, pages: Collection[int]) -> None:
        for page in pages:
            self._forget(page)
            heapq.heappush(self._returned, page)
        self.memory.discard_pages(pages)

    def _forget(self, page: int) -> None:
        """It no longer stands for its text."""
