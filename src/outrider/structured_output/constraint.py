"""The token masks that a grammar gives one reply, and how long a step waits for them."""

import math
import select
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.structured_output.connection import Connection, GrammarQuery
from outrider.structured_output.worker import GrammarState

# In one step, the engine waits this long for each reply's grammar, and this much more for them all.
# An ordinary answer takes a few tenths of a millisecond.
OWN_WAIT_SECONDS, SHARED_WAIT_SECONDS = 0.002, 0.01


@dataclass
class WaitBudget:
    """The seconds that a step may still spend waiting for grammar workers."""

    seconds: float


class Constraint:
    """Tracks one reply in its grammar, whose matcher runs in a worker process.

    A late answer never changes a token: the reply waits for the mask of each token, and draft
    tokens that get no answer in time are dropped. Outside an engine's steps, waits have no limit.
    """

    def __init__(self, connection: Connection, index: int, vocab_size: int) -> None:
        self._connection, self._index, self._vocab_size = connection, index, vocab_size
        self._tokens: list[int] = []
        self._query: GrammarQuery | None = None
        self._state: GrammarState | None = None
        self._known_valid: list[int] = []
        self._own, self._shared = WaitBudget(math.inf), WaitBudget(0)

    @staticmethod
    def begin_step(constraints: Iterable["Constraint"]) -> None:
        """Renew the wait budgets, and ask for missing masks so that they overlap the forward."""
        shared = WaitBudget(SHARED_WAIT_SECONDS)
        for constraint in constraints:
            constraint._own, constraint._shared = WaitBudget(OWN_WAIT_SECONDS), shared
            constraint._request_state()

    @staticmethod
    def wait_for_any(constraints: Iterable["Constraint"], seconds: float) -> None:
        """Sleep until a worker of these constraints answers, or for at most `seconds`."""
        poll = select.poll()
        for constraint in constraints:
            if channel := constraint._connection.channel:
                poll.register(channel.socket, select.POLLIN)
        poll.poll(1000 * seconds)

    def ready(self) -> bool:
        """Return, without waiting, whether the mask for the next token has arrived."""
        return self.wait(patient=False)

    def wait(self, patient: bool = True) -> bool:
        """Wait for the next token's mask within the step's budget, and return whether it came."""
        connection = self._connection
        while query := self._request_state():
            if not (self._wait_for(query) if patient else connection.wait(query, 0)):
                return False
            self._query, state = None, query.answer
            if state is None:  # The worker ended first. Unless that is final, another is asked.
                self._state = GrammarState() if connection.failure else None
            elif not (state.failure and connection.retry_without_drafts()):
                self._state = state
        return True

    @property
    def complete(self) -> bool:
        """Whether the reply matches the grammar and no further text could extend it."""
        return self._state is not None and self._state.complete

    @property
    def known_mask(self) -> bytes | None:
        """Return the next token's mask if it has already arrived, without asking the worker."""
        return (self._state and self._state.bitmask) or None

    def mask(self) -> bytes:
        """Return a bit for each token that may come next. `wait` must have returned true."""
        assert self._state is not None
        if self._state.failure:
            raise self._connection.refusal(self._state.failure)
        if self._connection.failure and not self._state.bitmask:
            raise self._connection.failure
        return self._state.bitmask

    def commit(self, token: int) -> None:
        self._tokens.append(token)
        self._state, self._known_valid = None, []

    def mask_after(self, draft: Sequence[int]) -> bytes | None:
        """Return the mask that follows `draft`, or None if it is forbidden or the mask is late."""
        if self._state and not draft:
            return self.known_mask
        return self._query_draft("mask_after", draft) or None

    def forced_after(self, draft: Sequence[int]) -> list[int]:
        """Return the tokens that the grammar forces after `draft`, or none if it answers late."""
        bitmask = self._state.bitmask if self._state and not draft else b""
        if len(bitmask) - bitmask.count(0) > 1:  # Several tokens fit, so none is forced.
            return []
        if not (forced := self._query_draft("forced_after", draft)):
            return []
        self._known_valid = [*draft, *forced]
        return [token for token in forced if token < self._vocab_size]

    def count_possible(self, draft: Sequence[int]) -> int:
        """Count the draft tokens before the first forbidden one. A late answer counts as zero."""
        if self._known_valid[: len(draft)] == list(draft):
            return len(draft)
        return self._query_draft("count_possible", draft) or 0

    def release(self) -> None:
        """Free the reply's matchers. After a preemption, they are rebuilt from its tokens."""
        self._connection.release(self._index)

    def _request_state(self) -> GrammarQuery | None:
        if self._state is None and self._query is None:
            self._query = self._connection.ask("next_mask", self._index, self._tokens)
        return self._query

    def _query_draft(self, method: str, draft: Sequence[int]) -> Any:
        if self._own.seconds + self._shared.seconds <= 0:
            return None
        query = self._connection.ask_about_draft(method, self._index, self._tokens, draft)
        self._wait_for(query)
        return query.answer

    def _wait_for(self, query: GrammarQuery) -> bool:
        started = time.monotonic()
        settled = self._connection.wait(query, self._own.seconds + self._shared.seconds)
        waited = time.monotonic() - started
        own = min(waited, self._own.seconds)
        self._own.seconds -= own
        self._shared.seconds = max(self._shared.seconds - (waited - own), 0)
        return settled
