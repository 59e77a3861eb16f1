"""A pool of window pages or of state checkpoints."""

import heapq
from collections import Counter, OrderedDict


class SidePool:
    """Each slot in use belongs to one page of the main pool, and may be evicted long before it.

    A slot whose reference count reaches zero is freed, unless it was marked as cacheable. Then it
    is idle, and the slot that has been idle longest is evicted first.

    Sequences *claim* in advance the most slots that they could reference, so allocation cannot
    fail. Claims leave `shared` slots over, for what is needed only during a forward pass.
    """

    def __init__(self, size: int, shared: int, max_idle: int) -> None:
        self.size, self.claimed = size, 0
        self._shared, self._max_idle = shared, max_idle
        self._free_heap = list(range(size))
        # All of these are keyed by the page of the main pool.
        self._slots: dict[int, int] = {}
        self._ref_counts: Counter[int] = Counter()
        self._cacheable: set[int] = set()
        self._idle: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, page: int) -> bool:
        return page in self._slots

    def __getitem__(self, page: int) -> int:
        return self._slots[page]

    @property
    def claimable(self) -> int:
        return max(self.size - self._shared - self.claimed, 0)

    @property
    def usage(self) -> float:
        return min(self.claimed / max(self.size - self._shared, 1), 1.0)

    def allocate(self) -> int:
        """Return the lowest free slot, which the caller must `attach` or `free`."""
        if not self._free_heap:
            self.evict(next(iter(self._idle)))
        return heapq.heappop(self._free_heap)

    def free(self, slot: int) -> None:
        heapq.heappush(self._free_heap, slot)

    def attach(self, page: int, slot: int) -> None:
        """Give a page a slot, and reference it. An earlier slot has the same bits, and stays."""
        if page in self._slots:
            self.free(slot)
        self._slots.setdefault(page, slot)
        self.add_ref(page)

    def add_ref(self, page: int) -> None:
        self._idle.pop(page, None)
        self._ref_counts[page] += 1

    def mark_cacheable(self, page: int) -> None:
        """Keep the page's slot for the prefix cache when its reference count reaches zero."""
        self._cacheable.add(page)

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        self._idle[page] = None
        if page not in self._cacheable:
            self.evict(page)
        elif len(self._idle) > self._max_idle:
            self.evict(next(iter(self._idle)))

    def move(self, page: int, duplicate: int) -> None:
        """Hand a page's slot, and its owner's reference if any, to a page with the same tokens."""
        if page not in self._slots:
            return
        was_referenced = self._ref_counts.pop(page, 0)
        self._idle.pop(page, None)
        self.attach(duplicate, self._slots.pop(page))
        if page in self._cacheable:
            self._cacheable.remove(page)
            self.mark_cacheable(duplicate)
        if not was_referenced:
            self.release(duplicate)

    def evict(self, page: int) -> None:
        assert page not in self._ref_counts
        if page in self._slots:
            self.free(self._slots.pop(page))
            self._idle.pop(page, None)
            self._cacheable.discard(page)
