"""Penalties on the tokens that a request has already seen."""

from collections.abc import Sequence

import numpy as np

from outrider.core.arrays import FloatArray
from outrider.core.params import SamplingParams


class Penalties:
    def __init__(self, params: SamplingParams, prompt: Sequence[int], vocab_size: int) -> None:
        self._params = params
        self._in_prompt = np.zeros(vocab_size, bool)
        self._in_prompt[list(prompt)] = True
        self._counts = np.zeros(vocab_size, np.float32)

    @staticmethod
    def wanted(params: SamplingParams) -> bool:
        return bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )

    def count(self, token: int) -> None:
        self._counts[token] += 1

    def apply(self, logits: FloatArray, guesses: Sequence[int]) -> None:
        """Change `logits` in place, as if `guesses` had been counted too."""
        params, counts = self._params, self._counts
        if guesses:
            counts = counts.copy()
            np.add.at(counts, list(guesses), 1)
        seen = np.flatnonzero(self._in_prompt | (counts > 0))
        values, times = logits[seen], counts[seen]
        scale = np.float32(params.repetition_penalty)
        values = np.where(values > 0, values / scale, values * scale)
        logits[seen] = (
            values - params.frequency_penalty * times - params.presence_penalty * (times > 0)
        )
