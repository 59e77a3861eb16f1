"""Decides which requests extend by how many tokens in a step, and who gives way for pages."""

from collections import deque
from collections.abc import Callable

from outrider.core.batch import PAGE_TOKENS
from outrider.engine.request import Request
from outrider.speculation.track import Track

# While replies are streaming, prefill takes smaller bites so that they keep flowing.
_PREFILL_ROWS_BESIDE_DECODING = 64


class Scheduler:
    """First come, first served. A running request holds pages for all its committed tokens."""

    def __init__(
        self, max_rows: int, max_running: int, on_release: Callable[[Track], None]
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._max_rows = max_rows
        self._max_running = max_running
        self._on_release = on_release

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def count_waiting(self) -> int:
        """With the choices that wait for a prompt. Any thread may ask."""
        waiting = list(self.waiting)
        in_prompt = [request for request in (*waiting, *self.running) if not request.generated]
        return len(waiting) + sum(len(request.followers) for request in in_prompt)

    def schedule(self) -> dict[Request, int]:
        """How many of its uncomputed tokens each request gets to run."""
        self._drop_cancelled()
        self._grow_running()
        for request in self.running:
            if request.uncomputed > 1:  # a neighbour may have computed the same text meanwhile
                request.skip_cached()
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
        """What it has computed stays in the cache, for its next turn, its retry or its return."""
        self.running.remove(request)
        request.state.publish(request.tokens, request.state.length)
        request.state.release()
        self._on_release(request.track)

    def _drop_cancelled(self) -> None:
        for request in [request for request in self.running if request.cancelled]:
            self.retire(request)
        if any(request.cancelled for request in self.waiting):
            self.waiting = deque(request for request in self.waiting if not request.cancelled)

    def _grow_running(self) -> None:
        """Out of pages, the youngest request waits. Recomputing its tokens gives the same bits."""
        if not self._reserve_all():
            for request in self.running:  # first take back what rejected drafts left reserved
                request.state.shrink(len(request.tokens))
        while not self._reserve_all():
            youngest = self.running[-1]
            self.retire(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _reserve_all(self) -> bool:
        return all(request.state.reserve(len(request.tokens)) for request in self.running)

    def _admit_waiting(self) -> None:
        while self.waiting and self._has_room_for(self.waiting[0]):
            request = self.waiting.popleft()
            request.skip_cached()
            request.state.reserve(len(request.tokens))
            self.running.append(request)

    def _has_room_for(self, request: Request) -> bool:
        if len(self.running) >= self._max_running:
            return False
        # A spare page for each running request, so that a newcomer is not preempted at once.
        needed = len(request.tokens) + PAGE_TOKENS * len(self.running)
        return request.state.room_after_reuse(request.tokens, request.reusable) >= needed
