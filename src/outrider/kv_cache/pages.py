"""The page allocator, with reference counts and least-recently-used eviction."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

from outrider.backends.model_runner import ModelRunner
from outrider.kv_cache.prefix_tree import Parent, PrefixTree, Tokens


class PagePool:
    """Each page is free, referenced by sequences, or *idle*: kept only for the prefix cache.

    The page that has been idle longest is evicted when none is free, or when more than `max_idle`
    are idle. It is always a leaf of the prefix tree, because a sequence references every page of
    its prefix and releases the last one first.
    """

    def __init__(self, size: int, max_idle: int, runner: ModelRunner) -> None:
        self.size = size
        self.prefix_cache = PrefixTree()
        self.runner = runner
        self._max_idle = max_idle
        self._never_used = 0
        self._free_heap: list[int] = []
        self._ref_counts: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        """Count the pages that can be allocated, which includes the idle ones."""
        return self.size - len(self._ref_counts)

    @property
    def usage(self) -> float:
        """Return the KV cache's usage, from 0 to 1, in the pool that will run out first."""
        return len(self._ref_counts) / self.size

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_referenced(self, page: int) -> bool:
        return page in self._ref_counts

    def allocate(self) -> int:
        """Reference the lowest free page, which keeps the resident memory compact."""
        assert self.free
        if self._free_heap:
            page = heapq.heappop(self._free_heap)
        elif self._never_used < self.size:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            page = self._evict()
        self._ref_counts[page] = 1
        return page

    def add_ref(self, page: int) -> None:
        self._idle.pop(page, None)
        self._ref_counts[page] += 1

    def touch(self, page: int) -> None:
        """Make an idle page the last to be evicted. The caller must reference its prefix."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def publish(self, parent: Parent, keys: Sequence[Tokens], page: int) -> None:
        """Add a page to the prefix cache, and free the idle pages that it makes redundant."""
        for displaced in self.prefix_cache.add(parent, keys, page):
            if displaced in self._idle:
                del self._idle[displaced]
                self._free([displaced])

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each of `pages`, which must be in the order of their tokens."""
        unwanted = []
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self.prefix_cache:
                    self._idle[page] = None
                else:
                    unwanted.append(page)
        unwanted += [self._evict() for _ in range(len(self._idle) - self._max_idle)]
        self._free(unwanted)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self.prefix_cache.remove(page)
        self._evict_side_slots(page)
        return page

    def _free(self, pages: Collection[int]) -> None:
        for page in pages:
            self._evict_side_slots(page)
            heapq.heappush(self._free_heap, page)
        self.runner.discard_pages(pages)

    def _evict_side_slots(self, page: int) -> None:
        """Let a hybrid pool drop what belongs to a page whose contents are gone."""
