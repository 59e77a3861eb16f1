"""Penalties on the tokens that a request has already seen."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outrider.api.params import SamplingParams
from outrider.system.arrays import FloatArray


class Penalties:
    """With a `window`, all three count its tokens. Without, only one counts the prompt's."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], window: int | None) -> None:
        self._params, self._prompt, self._window = params, prompt, window

    @staticmethod
    def wanted(params: SamplingParams) -> bool:
        return bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )

    def apply(self, logits: FloatArray, reply: NDArray[np.int64]) -> None:
        """Change `logits` in place."""
        params, scale = self._params, np.float32(self._params.repetition_penalty)
        if self._window is None:
            counted, seen = reply, np.concatenate([self._prompt_tokens, reply])
        else:
            text = np.concatenate([self._prompt_tokens, reply])
            counted = seen = text[max(len(text) - self._window, 0) :]
        values, times = logits[seen], np.bincount(counted, minlength=len(logits))[seen]
        values = np.where(values > 0, values / scale, values * scale)
        frequent = params.frequency_penalty * times.astype(np.float32)
        logits[seen] = values - frequent - params.presence_penalty * (times > 0)

    @cached_property
    def _prompt_tokens(self) -> NDArray[np.int64]:
        tokens = np.array(self._prompt, np.int64)
        return np.unique(tokens) if self._window is None else tokens
