"""Slots that each go with one page, but may be given up long before it."""

import heapq
from collections import Counter, OrderedDict


class SidePool:
    """A slot is free, held by sequences, or idle: kept since a text may go on from there.

    Sequences claim in advance the most that they could hold, so there is always a slot to take.
    Claims leave `shared` slots over, for what is needed only during a pass.
    """

    def __init__(self, size: int, shared: int, most_idle: int) -> None:
        self.size, self.claimed = size, 0
        self._shared, self._most_idle = shared, most_idle
        self._free = list(range(size))
        self._slots: dict[int, int] = {}
        self._holders: Counter[int] = Counter()
        self._worth_keeping: set[int] = set()
        self._idle: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, page: int) -> bool:
        return page in self._slots

    def __getitem__(self, page: int) -> int:
        return self._slots[page]

    @property
    def claimable(self) -> int:
        return max(self.size - self._shared - self.claimed, 0)

    @property
    def claimed_share(self) -> float:
        return min(self.claimed / max(self.size - self._shared, 1), 1.0)

    def take(self) -> int:
        """The lowest, which keeps the memory in use compact. It must be filed or put back."""
        if not self._free:
            self.forget(next(iter(self._idle)))
        return heapq.heappop(self._free)

    def put_back(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def file(self, page: int, slot: int) -> None:
        """And hold it. If the page has one already, that has the same bits, and stays."""
        if page in self._slots:
            self.put_back(slot)
        self._slots.setdefault(page, slot)
        self.hold(page)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def keep(self, page: int) -> None:
        """Once nobody holds it."""
        self._worth_keeping.add(page)

    def let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        self._idle[page] = None
        if page not in self._worth_keeping:
            self.forget(page)
        elif len(self._idle) > self._most_idle:
            self.forget(next(iter(self._idle)))

    def move(self, page: int, twin: int) -> None:
        """For a page that gives way to another with the same text. At most its owner holds it."""
        if page not in self._slots:
            return
        was_held = self._holders.pop(page, 0)
        self._idle.pop(page, None)
        self.file(twin, self._slots.pop(page))
        if page in self._worth_keeping:
            self._worth_keeping.remove(page)
            self.keep(twin)
        if not was_held:
            self.let_go(twin)

    def forget(self, page: int) -> None:
        assert page not in self._holders
        if page in self._slots:
            self.put_back(self._slots.pop(page))
            self._idle.pop(page, None)
            self._worth_keeping.discard(page)
