"""Decides which requests extend by how many tokens in a step, and who gives way for pages."""

from collections import deque
from collections.abc import Callable

from outrider.core.batch import PAGE_TOKENS
from outrider.engine.request import Request

# While replies are streaming, prefill takes smaller bites so that they keep flowing.
_PREFILL_ROWS_BESIDE_DECODING = 64


class Scheduler:
    """First come, first served. A running request holds pages for all its committed tokens."""

    def __init__(self, max_rows: int, max_running: int, on_release: Callable[[int], None]) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._max_rows = max_rows
        self._max_running = max_running
        self._on_release = on_release

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def schedule(self) -> dict[Request, int]:
        """How many of its uncomputed tokens each request gets to run."""
        self._drop_cancelled()
        self._grow_running()
        self._admit_waiting()

        decoding = [request for request in self.running if request.uncomputed == 1]
        rows = dict.fromkeys(decoding[: self._max_rows], 1)
        spare = self._max_rows - len(rows)
        if decoding:
            spare = min(spare, _PREFILL_ROWS_BESIDE_DECODING)
        for request in self.running:
            if request.uncomputed > 1 and spare:
                rows[request] = min(request.uncomputed, spare)
                spare -= rows[request]
        return rows

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        request.state.release()
        self._on_release(request.id)

    def _drop_cancelled(self) -> None:
        self.waiting = deque(request for request in self.waiting if not request.cancelled)
        for request in [request for request in self.running if request.cancelled]:
            self.retire(request)

    def _grow_running(self) -> None:
        """Out of pages, the youngest request waits. Recomputing its tokens gives the same bits."""
        while not all(request.state.reserve(len(request.tokens)) for request in self.running):
            youngest = self.running[-1]
            self.retire(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _admit_waiting(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            request = self.waiting[0]
            # A spare page for each running request, so that a newcomer is not preempted at once.
            if request.state.room < len(request.tokens) + PAGE_TOKENS * len(self.running):
                break
            request.state.reserve(len(request.tokens))
            self.running.append(self.waiting.popleft())
