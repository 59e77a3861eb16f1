"""One reply's place in its grammar, and how long the engine waits to learn it."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.structured_output.connection import Connection, GrammarQuery
from outrider.structured_output.worker import Verdict

Mask = NDArray[np.bool_]

# In one step, the engine waits this long for each reply's grammar, and this much more for them all.
# An ordinary answer takes a few tenths of a millisecond.
OWN_WAIT_SECONDS, SHARED_WAIT_SECONDS = 0.002, 0.01


@dataclass
class Patience:
    """The time that is left for waiting."""

    seconds: float


class Constraint:
    """Late answers cost time and nothing else: a reply waits for the verdict on each token, and
    guesses that get no answer in time are dropped. Outside an engine's steps it waits for ever.
    """

    def __init__(self, connection: Connection, index: int, vocab_size: int) -> None:
        self._connection, self._index, self._vocab_size = connection, index, vocab_size
        self._tokens: list[int] = []
        self._question: GrammarQuery | None = None
        self._verdict: Verdict | None = None
        self._known_possible: list[int] = []
        self._own, self._shared = Patience(math.inf), Patience(0)

    @staticmethod
    def begin_step(constraints: Iterable["Constraint"]) -> None:
        """Renew their time, and set the workers of new replies going during the pass."""
        shared = Patience(SHARED_WAIT_SECONDS)
        for constraint in constraints:
            constraint._own, constraint._shared = Patience(OWN_WAIT_SECONDS), shared
            constraint._ask_for_verdict()

    @staticmethod
    def wait_for_any(constraints: Iterable["Constraint"], seconds: float) -> None:
        Connection.wait_for_any((constraint._connection for constraint in constraints), seconds)

    def ready(self) -> bool:
        """Say at once whether the verdict on the committed tokens is here."""
        return self.wait(patient=False)

    def wait(self, patient: bool = True) -> bool:
        """Wait for the verdict for as long as this step allows, and say whether it is here."""
        connection = self._connection
        while question := self._ask_for_verdict():
            if not (self._wait_for(question) if patient else connection.wait(question, 0)):
                return False
            self._question, verdict = None, question.answer
            if verdict is None:  # The worker ended first. Unless that is final, another is asked.
                self._verdict = Verdict() if connection.failure else None
            elif not (verdict.failure and connection.retry_without_guesses()):
                self._verdict = verdict
        return True

    @property
    def complete(self) -> bool:
        """Nothing more can follow, not even more of the same."""
        return self._verdict is not None and self._verdict.complete

    def allowed(self) -> Mask:
        """The tokens that may come next. The verdict must be here."""
        assert self._verdict is not None
        if self._verdict.failure:
            raise self._connection.refusal(self._verdict.failure)
        if self._connection.failure and not self._verdict.bitmask:
            raise self._connection.failure
        return self._unpacked(self._verdict.bitmask)

    def commit(self, token: int) -> None:
        self._tokens.append(token)
        self._verdict, self._known_possible = None, []

    def allowed_after(self, guesses: Sequence[int]) -> Mask | None:
        known = None if guesses else self._verdict
        bitmask = known.bitmask if known else self._scout("allowed_after", guesses)
        return self._unpacked(bitmask) if bitmask else None

    def forced_after(self, guesses: Sequence[int]) -> list[int]:
        bitmask = self._verdict.bitmask if self._verdict and not guesses else b""
        if len(bitmask) - bitmask.count(0) > 1:  # There is a choice, so the worker is spared.
            return []
        if not (forced := self._scout("forced_after", guesses)):
            return []
        self._known_possible = [*guesses, *forced]
        return [token for token in forced if token < self._vocab_size]

    def count_possible(self, guesses: Sequence[int]) -> int:
        """Count the guesses that come before the first that is forbidden."""
        if self._known_possible[: len(guesses)] == list(guesses):
            return len(guesses)
        return self._scout("count_possible", guesses) or 0

    def release(self) -> None:
        """The reply has ended or left the batch. If it returns, it finds its place again."""
        self._connection.release(self._index)

    def _ask_for_verdict(self) -> GrammarQuery | None:
        if self._verdict is None and self._question is None:
            self._question = self._connection.ask("judge", self._index, self._tokens)
        return self._question

    def _scout(self, method: str, guesses: Sequence[int]) -> Any:
        if self._own.seconds + self._shared.seconds <= 0:
            return None
        question = self._connection.ask_about_guesses(method, self._index, self._tokens, guesses)
        self._wait_for(question)
        return question.answer

    def _wait_for(self, question: GrammarQuery) -> bool:
        started = time.monotonic()
        settled = self._connection.wait(question, self._own.seconds + self._shared.seconds)
        waited = time.monotonic() - started
        own = min(waited, self._own.seconds)
        self._own.seconds -= own
        self._shared.seconds = max(self._shared.seconds - (waited - own), 0)
        return settled

    def _unpacked(self, bitmask: bytes) -> Mask:
        bits = np.frombuffer(bitmask, np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
