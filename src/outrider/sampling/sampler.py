"""Turns one sequence's sampling parameters and text into the back end's input, row by row."""

import copy
import math
import secrets
import time
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outrider.api.errors import EngineError, RequestError
from outrider.api.options import NO_OPTIONS, Options
from outrider.api.params import SamplingParams
from outrider.backends.noise import noise_key
from outrider.backends.row_sampling import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    Bias,
    Cutoffs,
    Penalties,
    RowSampling,
    Sample,
    SamplerChain,
    SamplingRun,
    TokenArray,
)
from outrider.backends.step import Logits
from outrider.sampling.bans import Bans
from outrider.sampling.dry import Repeats
from outrider.sampling.thinking import Thinking
from outrider.structured_output.constraint import Constraint


class SampledRows(NamedTuple):
    """The `samples` of a planned run, and the segment's `logits`, in which it begins at `first`."""

    samples: Iterator[Sample]
    logits: Logits
    first: int = 0

    def retained(self) -> "SampledRows":
        """Return its first row, not yet sampled, in a form that outlives the step."""
        return SampledRows(iter(()), self.logits.retain(self.first))


class Sampler:
    """A token depends only on its logits, the seed and the committed text.

    A draft token's row counts only if all the draft tokens before it were accepted. So its
    penalties and bans can be planned before the step, as if they had been.

    A grammar's mask comes from another process, once the token before is known. So such a row is
    planned without its mask, and sampled again only if the mask forbids its token: the best of all
    tokens is also the best of any subset that has it. Top-k, top-p and min-p depend on the subset,
    so with those the row waits for its mask. So does a row with a chain of samplers, since
    mirostat learns from each token that is drawn.

    Attributes:
        seconds: The time spent on the host in `sample` and `sample_draft`.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        vocab_size: int,
        end_tokens: Collection[int],
        *,
        options: Options = NO_OPTIONS,
        choice: int = 0,
        bans: Bans | None = None,
        pieces: Sequence[bytes] = (),
        constraint: Constraint | None = None,
        thinking: Thinking | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        # Callers may give any kind of number, such as a bool, and back ends take plain ones.
        self.temperature = float(params.temperature)
        self.end_tokens = frozenset(end_tokens)
        self.constraint, self.thinking = constraint, thinking
        self.seconds = 0.0
        self._params, self._options, self._vocab_size = params, options, vocab_size
        self._bans, self._prompt, self._pieces, self._choice = bans, prompt, pieces, choice
        self._seed = secrets.randbits(63) if params.seed is None else int(params.seed)
        self._reply = array("q")
        self._unconfirmed: Sample | None = None
        self._penalizes = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self._cutoffs = None
        if self.temperature and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0):
            self._cutoffs = Cutoffs(
                int(params.top_k),
                float(params.top_p),
                float(params.min_p),
                temperature=1.0 if options.temperature_last else self.temperature,
            )
        self._repeats, self._most_surprise = repeats, 2.0 * params.mirostat_tau
        self._waits_for_masks = bool(constraint and self._cutoffs)
        self._samples_late = bool(options.chain or options.post_sampling_probs)

    def plan(self, first_row: int, draft: Sequence[int] = ()) -> SamplingRun:
        """Plan the target's rows: one for the next token, and one after each draft token."""
        if self._samples_late:
            return []
        mask = self.constraint.known_mask if self.constraint else None
        if self._waits_for_masks:
            return [self._target_row(first_row, (), self.thinking, mask)] if mask else []
        run, thinking = [], copy.copy(self.thinking)
        for depth, token in enumerate([*draft, None]):
            row = first_row + depth
            run.append(self._target_row(row, draft[:depth], thinking, None if depth else mask))
            run[-1].draft_token = token
            if thinking and token is not None:
                thinking.commit(token)
        return run

    def plan_leaf(self, row: int, path: Sequence[int]) -> SamplingRun:
        """Plan the target's row for a leaf, with which the draft tokens in `path` end."""
        if self._waits_for_masks or self._samples_late:
            return []
        if thinking := copy.copy(self.thinking):
            for token in path:
                thinking.commit(token)
        return [self._target_row(row, path, thinking)]

    def plan_scoring(self, first_row: int, tokens: Sequence[int], top: int) -> SamplingRun:
        """Plan rows that draw nothing, and report the logprobs of these tokens."""
        return [
            RowSampling(row=row, vocab_size=self._vocab_size, forced_token=token, logprobs=int(top))
            for row, token in enumerate(tokens, start=first_row)
        ]

    def sample(self, rows: SampledRows, index: int) -> Sample | None:
        """Commit the next token, which comes from row `index` of the target's output.

        Return None if the grammar's worker is late. The caller must then bring the same row
        again, once the constraint is `ready`.
        """
        started, constraint = time.perf_counter(), self.constraint
        if not self._unconfirmed and (not constraint or constraint.wait()):
            sample, mask = next(rows.samples, None), constraint.mask() if constraint else None
            if not (sample and _allows(mask, sample.token)):
                sampling = self._target_row(rows.first + index, (), self.thinking, mask)
                [sample] = rows.logits.sample([sampling])
            self._unconfirmed = require_token(sample)
            if constraint:
                constraint.commit(sample.token)
        sample = None
        # Only the grammar's verdict on a token says whether the reply ends with it.
        if self._unconfirmed and (not constraint or constraint.wait()):
            sample, self._unconfirmed = self._unconfirmed, None
            self._commit(sample)
        self.seconds += time.perf_counter() - started
        return sample

    @property
    def drafts_blindly(self) -> bool:
        """Say whether a drafter's row can be planned before the tokens in front of it are known."""
        return not (self.constraint or self._bans or self._penalizes or self._repeats)

    def plan_draft(
        self, earlier: Sequence[int], following: Sequence[int | None] = (), runners_up: int = 0
    ) -> SamplingRun:
        """Plan a drafter's rows: one after the `earlier` drafts, and one after each `following`.

        None stands for whichever token the row before gives. The rows have the rules and the noise
        that the target's will have, so the two agree as often as their distributions allow.
        """
        run = [self._draft_row(0, earlier, runners_up)]
        for token in following:
            if self.constraint or (token is None and not self.drafts_blindly):
                break
            run[-1].draft_token, earlier = token, [*earlier, token or 0]
            run.append(self._draft_row(len(run), earlier, runners_up))
        return run

    def sample_draft(
        self, rows: SampledRows, index: int, earlier: Sequence[int], runners_up: int
    ) -> Sample:
        """Return the draft token of row `index` of a drafter's output, and commit nothing."""
        started = time.perf_counter()
        if not (sample := next(rows.samples, None)):
            sampling = self._draft_row(rows.first + index, earlier, runners_up)
            [sample] = rows.logits.sample([sampling])
        self.seconds += time.perf_counter() - started
        return sample if sample.token >= 0 else Sample(0)

    def _commit(self, sample: Sample) -> None:
        self._reply.append(sample.token)
        if self.thinking:
            self.thinking.commit(sample.token)
        if self._repeats:
            self._repeats = self._repeats.after([sample.token], self._pieces)
        if self._params.mirostat and sample.probability:  # A forced token has none.
            error = -math.log2(sample.probability) - self._params.mirostat_tau
            self._most_surprise -= self._params.mirostat_eta * error

    def _draft_row(self, row: int, earlier: Sequence[int], runners_up: int) -> RowSampling:
        mask = self.constraint.mask_after(earlier) if self.constraint else None
        sampling = self._row(row, earlier, mask)
        sampling.from_drafter, sampling.runners_up = True, runners_up
        sampling.previous_token = (earlier or self._reply or self._prompt)[-1]
        return sampling

    def _target_row(
        self, row: int, earlier: Sequence[int], thinking: Thinking | None, mask: bytes | None = None
    ) -> RowSampling:
        sampling = self._row(row, earlier, mask)
        if self._params.logprobs is not None:
            sampling.logprobs = int(self._params.logprobs)
            sampling.post_sampling = self._options.post_sampling_probs
        forced = thinking.forced_token if thinking else None
        if forced is not None and _allows(mask, forced):
            sampling.forced_token = forced
        return sampling

    def _row(self, row: int, earlier: Sequence[int], mask: bytes | None) -> RowSampling:
        params, position = self._params, len(self._reply) + len(earlier)
        sampling = RowSampling(
            row=row,
            vocab_size=self._vocab_size,
            grammar_mask=mask,
            cutoffs=self._cutoffs,
            temperature=self.temperature,
        )
        if self.temperature or self._options.chain:
            sampling.noise_key = noise_key(self._seed, self._choice, position)
        sampling.biases = biases = [self._logit_bias] if params.logit_bias else []
        if self._bans or self._penalizes:
            reply = self._reply + array("q", earlier)
            if self._bans:
                biases += self._bans.biases(self._prompt, reply, self._pieces)
                sampling.allowed_tokens = self._bans.allowed_tokens
            if self._penalizes:
                sampling.penalties = self._penalties(np.frombuffer(reply, np.int64))
        if position < params.min_tokens and len(self.end_tokens) < self._vocab_size:
            biases.append(self._no_ending)
        if self._options.chain:
            repeats = self._repeats and self._repeats.after(earlier, self._pieces)
            dry = repeats.bias(self._pieces) if repeats else None
            sampling.chain = SamplerChain(self._chain_steps(position), sampling.penalties, dry)
        return sampling

    def _chain_steps(self, position: int) -> list[tuple[str, float]]:
        # Negative positions give XTC's coin bits of its own, which drafts cannot use up either.
        coin = noise_key(self._seed, self._choice, -1 - position) / 2**64
        return [
            (name, self._most_surprise if name.startswith("mirostat") else setting)
            for name, setting in self._options.chain
            if name != "xtc" or coin < self._params.xtc_probability
        ]

    def _penalties(self, reply: TokenArray) -> Penalties:
        """Without a window, only the repetition penalty counts the prompt, as in vLLM."""
        params, window = self._params, self._options.penalty_window
        seen, counted = np.concatenate([self._prompt_tokens, reply]), reply
        if window is not None:
            seen = counted = seen[max(len(seen) - window, 0) :]
        sizes = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        return Penalties(seen, counted, *map(float, sizes))

    # These arrays are built on first use, so that a request in the queue takes little memory.

    @cached_property
    def _prompt_tokens(self) -> TokenArray:
        if (window := self._options.penalty_window) is None:
            return np.unique(np.array(self._prompt, np.int64))
        return np.array(self._prompt[max(len(self._prompt) - window, 0) :], np.int64)

    @cached_property
    def _logit_bias(self) -> Bias:
        biases = self._params.logit_bias
        return Bias(np.fromiter(biases.keys(), np.int64), np.fromiter(biases.values(), np.float32))

    @cached_property
    def _no_ending(self) -> Bias:
        return Bias(np.fromiter(self.end_tokens, np.int64))


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is None or (token >= 0 and bool(mask[token // 8] >> token % 8 & 1))


def require_token(sample: Sample) -> Sample:
    """Return the sample, or raise the reason why the back end could draw no token."""
    if sample.token == NOT_FINITE:
        raise EngineError("the model produced logits that are not finite")
    if sample.token == NOTHING_ALLOWED:
        raise RequestError("the request's bans leave no token to choose")
    return sample
