"""Chooses one request's tokens. A choice depends on the logits, the seed and the committed text."""

import math
import secrets
import time
from collections.abc import Collection, Sequence

import numpy as np

from outrider.core.arrays import FloatArray
from outrider.core.backend import Draw
from outrider.core.errors import EngineError
from outrider.core.noise import noise_key
from outrider.core.params import SamplingParams
from outrider.sampling.cutoffs import lowest_kept_logit, relative_weights
from outrider.sampling.penalties import Penalties


class Sampler:
    """`seconds` is the time that it has spent on samples and guesses."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        vocab_size: int,
        end_tokens: Collection[int],
        draw: Draw,
    ) -> None:
        self._params = params
        self._vocab_size = vocab_size
        self.temperature = params.temperature
        self.end_tokens = frozenset(end_tokens)
        self.seconds = 0.0
        self._draw = draw
        self._seed = secrets.randbits(63) if params.seed is None else int(params.seed)
        self._committed = 0
        self._biased_tokens = np.fromiter(params.logit_bias.keys(), np.int64)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        wanted = Penalties.wanted(params)
        self._penalties = Penalties(params, prompt, vocab_size) if wanted else None

    def sample(self, logits: FloatArray) -> int:
        """Choose the next token from the target's logits, and commit to it."""
        started = time.perf_counter()
        if not (math.isfinite(logits.max()) and math.isfinite(logits.min())):
            raise EngineError("the model produced logits that are not finite")
        token = self._choose(self._adjusted(logits, ()), self._committed)
        self._committed += 1
        if self._penalties:
            self._penalties.count(token)
        self.seconds += time.perf_counter() - started
        return token

    def guess(self, logits: FloatArray, earlier_guesses: Sequence[int]) -> tuple[int, float]:
        """What `sample` would choose from a drafter's logits, and that token's probability.

        It meets the noise that the target will meet, and changes nothing.
        """
        started = time.perf_counter()
        if missing := max(0, self._vocab_size - len(logits)):
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        logits = self._adjusted(logits[: self._vocab_size], earlier_guesses)
        token = self._choose(logits, self._committed + len(earlier_guesses))
        weights = relative_weights(logits, self._params.temperature or 1)
        probability = float(weights[token] / weights.sum())
        self.seconds += time.perf_counter() - started
        return token, probability

    def _adjusted(self, logits: FloatArray, guesses: Sequence[int]) -> FloatArray:
        too_early_to_end = self._committed + len(guesses) < self._params.min_tokens
        if not (self._penalties or self._biases.size or too_early_to_end):
            return logits
        logits = logits.copy()
        logits[self._biased_tokens] += self._biases
        if self._penalties:
            self._penalties.apply(logits, guesses)
        if too_early_to_end and len(self.end_tokens) < len(logits):
            logits[list(self.end_tokens)] = -np.inf
        return logits

    def _choose(self, logits: FloatArray, position: int) -> int:
        params = self._params
        if params.temperature == 0:
            return int(logits.argmax())
        key = noise_key(self._seed, choice=0, position=position)
        return self._draw(logits, params.temperature, lowest_kept_logit(logits, params), key)
