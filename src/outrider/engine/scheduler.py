"""Decides which requests run in a step, and for how many tokens.

Places in the batch, prefill rows and pages are shared among calls, not among requests, so a call
with many prompts or choices gets no more of them than a call with one. Within a call, the first
to come is the first served.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity
from outrider.engine.request import Listener
from outrider.engine.sequence import Request
from outrider.speculation.track import Track
from outrider.system.arrays import ceil_div

# While replies are streaming, prefill takes smaller bites so that they keep flowing.
_PREFILL_ROWS_BESIDE_DECODING = 64
# Each call under a grammar has a process while it is admitted. More such calls wait for a place.
_MAX_CALLS_WITH_GRAMMARS = 128
_TOKENS_BEFORE_MAKING_WAY = 16


@dataclass(eq=False)
class _Group:
    """The requests of one call, with the numbers of its last turn and its last turn to prefill."""

    waiting: deque[Request] = field(default_factory=deque)
    admitted: list[Request] = field(default_factory=list)
    last_turn: int = 0
    last_prefill: int = 0


class Scheduler:
    """An admitted request holds pages for all its committed tokens. One that waits for its grammar
    has none of them left to compute, so it is passed over.

    If more are admitted than a batch has places, they take turns step by step.
    """

    def __init__(
        self, capacity: Capacity, max_running: int, on_release: Callable[[Track], None]
    ) -> None:
        self.preemptions = 0
        self._capacity = capacity
        self._max_running = min(max_running, capacity.rows)
        self._on_release = on_release
        # The requests of one call report to one listener.
        self._groups: dict[Listener, _Group] = {}
        # Oldest first, each with the number of its last turn.
        self._admitted: dict[Request, int] = {}
        self._turns = self._prefill_steps = 0

    @property
    def idle(self) -> bool:
        return not self._groups

    @property
    def running(self) -> list[Request]:
        """As many admitted requests as a batch holds. Any thread may ask."""
        return list(self._admitted)[: self._max_running]

    @property
    def waiting(self) -> list[Request]:
        """The others, whether they wait for a turn or for pages. Any thread may ask."""
        waiting = list(self._admitted)[self._max_running :]
        for group in list(self._groups.values()):
            waiting += group.waiting
        return waiting

    def count_waiting(self) -> int:
        """With the choices that wait for a prompt. Any thread may ask."""
        waiting = self.waiting
        in_prompt = [request for request in (*waiting, *self.running) if not request.generated]
        return len(waiting) + sum(len(request.followers) for request in in_prompt)

    def add(self, request: Request) -> None:
        self._group_of(request).waiting.append(request)

    def add_first(self, requests: Sequence[Request]) -> None:
        """Queue requests that have begun, ahead of the rest of their call."""
        for request in reversed(requests):
            self._group_of(request).waiting.appendleft(request)

    def schedule(self) -> dict[Request, int]:
        """How many of its uncomputed tokens each request gets to run."""
        self._drop_cancelled()
        for request in self._admitted:
            request.choose_factors()
        self._grow_admitted()
        for request in self._admitted:
            if request.uncomputed > 1:  # a neighbour may have computed the same text meanwhile
                request.skip_cached()
        self._admit_waiting()

        rows = {request: 1 for request in self._admitted if request.uncomputed == 1}
        spare = self._capacity.rows - min(len(rows), self._max_running - 1)
        rows |= self._prefill_rows(min(spare, _PREFILL_ROWS_BESIDE_DECODING) if rows else spare)
        if len(rows) > self._max_running:
            rows = {request: rows[request] for request in self._in_turn(rows)}
        self._note_step(rows)
        return rows

    def retire(self, request: Request) -> None:
        """What it has computed stays in the cache, for its next turn, its retry or its return."""
        group = self._groups[request.listener]
        if request in self._admitted:
            group.admitted.remove(request)
            del self._admitted[request]
            request.state.publish(request.tokens, request.state.length)
            request.state.release()
            self._on_release(request.track)
        else:  # It has ended on a token from held logits, which needs no pages.
            group.waiting.remove(request)
        request.release_grammar()
        if not (group.admitted or group.waiting):
            del self._groups[request.listener]

    def _group_of(self, request: Request) -> _Group:
        return self._groups.setdefault(request.listener, _Group(last_prefill=self._turns))

    def _prefill_rows(self, spare: int) -> dict[Request, int]:
        """Short prompts go first. For the rest, steps alternate between the call with the least
        left, which ends waits soonest, and the call that has waited longest, so that none starves.

        Splitting each step evenly would make calls with one system prompt compute it side by side.
        """
        unfinished = {
            group: prompts
            for group in self._groups.values()
            if (prompts := [request for request in group.admitted if request.uncomputed > 1])
        }

        def urgency(group: _Group) -> tuple[int, int]:
            left = sum(request.uncomputed for request in unfinished[group])
            by_wait = self._prefill_steps % 2 and left > spare // 2
            return (group.last_prefill if by_wait else -1), left

        rows = {}
        for group in sorted(unfinished, key=urgency):
            for request in unfinished[group]:
                if spare:
                    state = request.state
                    rows[request] = min(request.uncomputed, spare, state.longest - state.length)
                    spare -= rows[request]
        return rows

    def _in_turn(self, ready: Iterable[Request]) -> list[Request]:
        """Fill the batch in rounds of one request from each call, the longest rested first."""
        rounds, turns = dict.fromkeys(self._groups, 0), {}
        for request in sorted(ready, key=self._admitted.__getitem__):
            turns[request] = rounds[request.listener], self._groups[request.listener].last_turn
            rounds[request.listener] += 1
        return sorted(turns, key=turns.__getitem__)[: self._max_running]

    def _note_step(self, rows: Iterable[Request]) -> None:
        self._prefill_steps += any(request.uncomputed > 1 for request in rows)
        for request in rows:
            self._turns += 1
            group = self._groups[request.listener]
            group.last_turn = self._admitted[request] = self._turns
            if request.uncomputed > 1:
                group.last_prefill = self._turns

    def _drop_cancelled(self) -> None:
        for request in [request for request in self._admitted if request.cancelled]:
            self.retire(request)
        for listener, group in list(self._groups.items()):
            if cancelled := [request for request in group.waiting if request.cancelled]:
                for request in cancelled:
                    request.release_grammar()
                group.waiting = deque(request for request in group.waiting if not request.cancelled)
                if not (group.admitted or group.waiting):
                    del self._groups[listener]

    def _grow_admitted(self) -> None:
        if not self._reserve_all():
            for request in self._admitted:  # first take back what rejected drafts left reserved
                request.state.shrink(len(request.tokens))
        while not self._reserve_all():
            self._preempt(self._youngest_over_share() or next(reversed(self._admitted)))

    def _reserve_all(self) -> bool:
        return all(request.state.reserve(len(request.tokens)) for request in self._admitted)

    def _preempt(self, request: Request) -> None:
        """Recomputing its tokens later gives the same bits."""
        self.add_first([request])
        self.retire(request)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """A request within its call's fair share gets in at once, at the cost of calls that are
        over theirs. Larger requests wait in line, so that the largest is not passed for ever.
        """
        line_moves = True
        groups = [group for group in self._groups.values() if group.waiting]
        for group in sorted(groups, key=lambda group: len(group.admitted)):
            while group.waiting and len(group.admitted) < self._max_running:
                request = group.waiting[0]
                if request.held_logits is not None:
                    break
                lacks_worker = self._lacks_grammar_worker(group)
                donor = (
                    self._grammar_worker_donor() if lacks_worker and not group.last_turn else None
                )
                if lacks_worker and not donor:
                    break
                request.choose_factors()
                if self._is_within_share([*group.admitted, request]):
                    while not self._has_room_for(request):
                        if not (victim := self._youngest_over_share()):
                            return
                        self._preempt(victim)
                elif not (line_moves := line_moves and self._has_room_for(request)):
                    break
                while donor and donor.admitted:
                    self._preempt(donor.admitted[-1])
                group.waiting.remove(request)
                request.skip_cached()
                request.state.reserve(len(request.tokens))
                group.admitted.append(request)
                self._admitted[request] = 0

    def _lacks_grammar_worker(self, group: _Group) -> bool:
        if group.admitted or not group.waiting[0].job.constraints:
            return False
        calls = {request.listener for request in self._admitted if request.job.constraints}
        return len(calls) >= max(_MAX_CALLS_WITH_GRAMMARS, self._max_running)

    def _grammar_worker_donor(self) -> _Group | None:
        """Return the call that has come furthest, which makes way for one that has not begun."""
        progress = {
            group: max(request.generated for request in group.admitted)
            for group in self._groups.values()
            if group.admitted and group.admitted[0].job.constraints
            if all(request.held_logits is None for request in group.admitted)
        }
        furthest = max(progress, key=progress.__getitem__, default=None)
        return furthest if furthest and progress[furthest] >= _TOKENS_BEFORE_MAKING_WAY else None

    def _has_room_for(self, request: Request) -> bool:
        # A spare page for each admitted request, so that a newcomer is not preempted at once.
        needed = len(request.tokens) + PAGE_TOKENS * len(self._admitted)
        return request.state.room_after_reuse(request.tokens, request.reusable) >= needed

    def _is_within_share(self, requests: Sequence[Request]) -> bool:
        """Their number counts too, since each holds a place for windowed or recurrent state."""
        calls = len(self._groups)
        pages = sum(ceil_div(len(request.tokens), PAGE_TOKENS) + 1 for request in requests)
        most_requests = max(ceil_div(len(self._admitted), calls), 1)
        return pages * calls <= self._capacity.pages and len(requests) <= most_requests

    def _youngest_over_share(self) -> Request | None:
        over = {
            listener
            for listener, group in self._groups.items()
            if not self._is_within_share(group.admitted)
        }
        return next((each for each in reversed(self._admitted) if each.listener in over), None)
