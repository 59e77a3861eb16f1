"""One reply's place in its grammar."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from outrider.core.errors import RequestError

Mask = NDArray[np.bool_]


class Constraint:
    """The judge sees committed tokens only, and guesses go to a scout.

    A matcher's limits count all the work of its copies too, deep or not. So a judge is compiled
    for one reply alone, and only the scouts, whose failure costs nothing but time, are copies.
    """

    def __init__(self, judge: LLMatcher, first_scout: LLMatcher, vocab_size: int) -> None:
        self._judge, self._first_scout, self._vocab_size = judge, first_scout, vocab_size
        self._unscouted: list[int] = []
        self._scouted_guesses: Sequence[int] = ()

    @property
    def complete(self) -> bool:
        """Nothing more can follow, not even more of the same."""
        return self._judge.is_stopped()

    def allowed(self) -> Mask:
        mask = self._mask(self._judge)
        self._require_working()
        return mask

    def commit(self, token: int) -> None:
        self._judge.consume_token(token)
        self._require_working()
        self._unscouted.append(token)

    def allowed_after(self, guesses: Sequence[int]) -> Mask | None:
        return self._mask(self._scout) if self.count_possible(guesses) == len(guesses) else None

    def forced_after(self, guesses: Sequence[int]) -> list[int]:
        if self.count_possible(guesses) < len(guesses):
            return []
        return [token for token in self._scout.compute_ff_tokens() if token < self._vocab_size]

    def count_possible(self, guesses: Sequence[int]) -> int:
        """How many guesses come before the first that is forbidden. The scout stays after those."""
        scout = self._scout
        if self._unscouted or guesses != self._scouted_guesses:
            scout.rollback(len(self._scouted_guesses))
            scout.consume_tokens(self._unscouted)
            self._unscouted = []
            self._scouted_guesses = guesses[: scout.try_consume_tokens(list(guesses))]
        return len(self._scouted_guesses)

    @cached_property
    def _scout(self) -> LLMatcher:
        return self._first_scout.deep_copy()

    def _mask(self, matcher: LLMatcher) -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _require_working(self) -> None:
        if self._judge.is_error():
            raise RequestError(
                f"the grammar failed in mid-reply ({self._judge.stop_reason()}): "
                "it is too complex, or has led to a dead end"
            )
