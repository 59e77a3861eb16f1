"""Chooses one request's tokens. A choice depends on the logits, the seed and the committed text."""

import math
import secrets
import time
from array import array
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from outrider.api.errors import EngineError, RequestError
from outrider.api.options import NO_OPTIONS, Options
from outrider.api.params import SamplingParams
from outrider.backends.model_runner import Draws
from outrider.backends.noise import noise_key
from outrider.sampling.bans import Bans
from outrider.sampling.cutoffs import lowest_kept_logit, relative_weights
from outrider.sampling.penalties import Penalties
from outrider.sampling.thinking import Thinking
from outrider.structured_output.constraint import Constraint, Mask
from outrider.system.arrays import FloatArray


class Sampler:
    """`seconds` is the time that it has spent on samples and guesses."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        vocab_size: int,
        end_tokens: Collection[int],
        draws: Draws,
        *,
        options: Options = NO_OPTIONS,
        choice: int = 0,
        bans: Bans | None = None,
        pieces: Sequence[bytes] = (),
        constraint: Constraint | None = None,
        thinking: Thinking | None = None,
    ) -> None:
        self.temperature = params.temperature
        self.end_tokens = frozenset(end_tokens)
        self.constraint, self.thinking = constraint, thinking
        self.seconds = 0.0
        self._params, self._options, self._vocab_size = params, options, vocab_size
        self._draws, self._choice = draws, choice
        self._seed = secrets.randbits(63) if params.seed is None else int(params.seed)
        self._reply = array("q")
        self._chosen: int | None = None
        wanted = Penalties.wanted(params)
        self._penalties = Penalties(params, prompt, options.penalty_window) if wanted else None
        self._bans, self._prompt, self._pieces = bans, prompt, pieces

    def foresee(self, count: int) -> None:
        """The next pass may give the logits for this many of the coming tokens."""
        if self.temperature:
            positions = range(len(self._reply), len(self._reply) + count)
            keys = (noise_key(self._seed, self._choice, position) for position in positions)
            self._draws.expect_draws(keys, self._vocab_size)

    def sample(self, logits: FloatArray) -> int | None:
        """Choose the next token from the target's logits, and commit to it.

        Return None if the grammar's worker is late. The caller must then bring the same logits
        again, once the constraint is `ready`.
        """
        started, constraint = time.perf_counter(), self.constraint
        if self._chosen is None and (not constraint or constraint.wait()):
            self._chosen = self._choose_next(logits)
            if constraint:
                constraint.commit(self._chosen)
        token = None
        # Only the grammar's verdict on a token says whether the reply ends with it.
        if self._chosen is not None and (not constraint or constraint.wait()):
            token, self._chosen = self._chosen, None
            self._reply.append(token)
            if self.thinking:
                self.thinking.commit(token)
        self.seconds += time.perf_counter() - started
        return token

    def guess(self, logits: FloatArray, earlier_guesses: Sequence[int]) -> tuple[int, float]:
        """What `sample` would choose from a drafter's logits, and that token's probability.

        It meets the noise that the target will meet, and changes nothing.
        """
        started = time.perf_counter()
        if missing := max(0, self._vocab_size - len(logits)):
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        allowed = self.constraint.allowed_after(earlier_guesses) if self.constraint else None
        logits = self._adjusted(logits[: self._vocab_size], earlier_guesses, allowed)
        token, probability = 0, 0.0
        if logits.max() > -np.inf:
            token = self._choose(logits, len(self._reply) + len(earlier_guesses))
            weights = relative_weights(logits, self._params.temperature or 1)
            probability = float(weights[token] / weights.sum())
        self.seconds += time.perf_counter() - started
        return token, probability

    def _choose_next(self, logits: FloatArray) -> int:
        require_finite(logits)
        allowed = self.constraint.allowed() if self.constraint else None
        forced = self.thinking.forced_token if self.thinking else None
        if forced is not None and (allowed is None or allowed[forced]):
            return forced
        adjusted = self._adjusted(logits, (), allowed)
        if adjusted is not logits and adjusted.max() == -np.inf:
            raise RequestError("the request's bans leave no token to choose")
        return self._choose(adjusted, len(self._reply))

    def _adjusted(
        self, logits: FloatArray, guesses: Sequence[int], allowed: Mask | None
    ) -> FloatArray:
        adjusted = logits
        too_early_to_end = len(self._reply) + len(guesses) < self._params.min_tokens
        if self._penalties or self._bans or self._params.logit_bias or too_early_to_end:
            adjusted, reply = logits.copy(), self._reply + array("q", guesses)
            biased_tokens, biases = self._biases
            adjusted[biased_tokens] += biases
            if self._bans:
                self._bans.apply(adjusted, self._prompt, reply, self._pieces)
            if self._penalties:
                self._penalties.apply(adjusted, np.frombuffer(reply, np.int64))
            if too_early_to_end and len(self.end_tokens) < len(logits):
                adjusted[list(self.end_tokens)] = -np.inf
        if allowed is None:
            return adjusted
        # Where the other rules forbid all that the grammar allows, the grammar wins.
        kept = np.where(allowed, adjusted, -np.inf)
        return kept if kept.max() > -np.inf else np.where(allowed, logits, -np.inf)

    def _choose(self, logits: FloatArray, position: int) -> int:
        params = self._params
        if params.temperature == 0:
            return int(logits.argmax())
        cutting_temperature = 1.0 if self._options.temperature_last else params.temperature
        floor = lowest_kept_logit(logits, params, cutting_temperature)
        key = noise_key(self._seed, self._choice, position)
        return self._draws.draw(logits, params.temperature, floor, key)

    @cached_property
    def _biases(self) -> tuple[np.typing.NDArray[np.int64], FloatArray]:
        """Built on first use, so that a request in the queue takes little memory."""
        biases = self._params.logit_bias
        return np.fromiter(biases.keys(), np.int64), np.fromiter(biases.values(), np.float32)


def require_finite(logits: FloatArray) -> None:
    if not (math.isfinite(logits.max()) and math.isfinite(logits.min())):
        raise EngineError("the model produced logits that are not finite")
