"""Samples rows of logits in NumPy, one at a time, for back ends whose logits are on the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from outrider.backends.row_sampling import (
    COLDEST,
    NOT_FINITE,
    NOTHING_ALLOWED,
    Cutoffs,
    RowSampling,
    Sample,
    SamplingRun,
)
from outrider.backends.sampler_chain import penalize, run_chain
from outrider.backends.step import SegmentOutput, StepInput, output_rows
from outrider.models.heads.readout import Readout
from outrider.system.arrays import FloatArray

# The Gumbel-max draw among the logits that reach a floor: (logits, temperature, floor, noise key).
Draw = Callable[[FloatArray, float, float, int], int]
_LEAST_WEIGHT = 1e-20


def sample_on_host(step: StepInput, rows: FloatArray, draw: Draw) -> list[SegmentOutput]:
    """Return each segment's output, given the output rows of the whole step."""
    handles = [HostLogits(rows[own], draw, step.readout) for own in output_rows(step.segments)]
    return [
        SegmentOutput([logits.sample(run) for run in segment.sampling], logits)
        for segment, logits in zip(step.segments, handles, strict=True)
    ]


@dataclass(slots=True)
class HostLogits:
    rows: FloatArray
    draw: Draw
    readout: Readout | None = None

    def sample(self, run: SamplingRun) -> Iterator[Sample]:
        # Lazily, since the rows after a rejected draft token or a stop string are never needed.
        for sampling in run:
            yield (sample := self._sample_row(sampling))
            if sampling.draft_token not in (None, sample.token):
                return

    def retain(self, row: int) -> "HostLogits":
        return replace(self, rows=self.rows[[row]])

    def to_host(self) -> FloatArray:
        return self.rows

    def _sample_row(self, sampling: RowSampling) -> Sample:
        logits = self.rows[sampling.row]
        if self.readout:
            logits = self.readout.logits(logits, sampling.previous_token)
        if (missing := sampling.vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        return sample_row(logits[: sampling.vocab_size], sampling, self.draw)


def sample_row(logits: FloatArray, sampling: RowSampling, draw: Draw) -> Sample:
    if not (sampling.from_drafter or (math.isfinite(logits.max()) and math.isfinite(logits.min()))):
        return Sample(NOT_FINITE)
    if sampling.forced_token is not None:
        return _with_logprobs(Sample(sampling.forced_token), logits, None, sampling)
    processed = _processed(logits, sampling)
    if (processed is not logits or sampling.from_drafter) and not processed.max() > -np.inf:
        return Sample(NOTHING_ALLOWED)
    left, temperature, floor = processed, sampling.temperature, -math.inf
    if sampling.chain:
        left, temperature = run_chain(processed, sampling.chain), 1.0
    elif temperature and sampling.cutoffs:
        floor = lowest_kept_logit(processed, sampling.cutoffs)
    token = (
        draw(left, temperature, floor, sampling.noise_key) if temperature else int(left.argmax())
    )
    if sampling.from_drafter:
        return _draft_sample(processed, token, sampling, draw)
    if not (temperature and (sampling.chain or sampling.post_sampling)):
        return _with_logprobs(Sample(token), logits, None, sampling)
    shares = relative_weights(left, temperature) * (left >= floor)
    shares /= shares.sum(dtype=np.float64)
    return _with_logprobs(Sample(token, float(shares[token])), logits, shares, sampling)


def _with_logprobs(
    sample: Sample, logits: FloatArray, shares: FloatArray | None, sampling: RowSampling
) -> Sample:
    """`shares` is the distribution that the token was drawn from, unless the token was certain."""
    if (count := sampling.logprobs) is None:
        return sample
    if not sampling.post_sampling:
        log_total = float(logits.max()) + math.log(relative_weights(logits, 1).sum())
        top = [(each, float(logits[each]) - log_total) for each in _top(logits, count)]
        return sample._replace(logprob=float(logits[sample.token]) - log_total, top_logprobs=top)
    if shares is None:
        return sample._replace(top_logprobs=[(sample.token, 0.0)][:count])
    top = [(each, math.log(shares[each])) for each in _top(shares, count) if shares[each]]
    return sample._replace(logprob=math.log(sample.probability), top_logprobs=top)


def _draft_sample(logits: FloatArray, token: int, sampling: RowSampling, draw: Draw) -> Sample:
    temperature, key = sampling.temperature, sampling.noise_key
    weights = relative_weights(logits, temperature or 1)
    first, probability, runners_up = token, float(weights[token] / weights.sum()), []
    left = logits.copy() if sampling.runners_up else logits
    for _ in range(sampling.runners_up):
        left[token], weights[token] = -np.inf, 0
        if (total := weights.sum()) < _LEAST_WEIGHT:  # The others have all but underflowed.
            if not left.max() > -np.inf:
                break
            total = (weights := relative_weights(left, temperature or 1)).sum()
        token = draw(left, temperature, -np.inf, key) if temperature else int(left.argmax())
        runners_up.append((token, float(weights[token] / total)))
    return Sample(first, probability, runners_up=tuple(runners_up))


def lowest_kept_logit(logits: FloatArray, cutoffs: Cutoffs) -> float:
    top_k, top_p, min_p, temperature = cutoffs
    floor = -math.inf
    if top_k > 0 and logits.min() == floor:  # A partition of many ties is very slow.
        logits = logits[logits > floor]
    if 0 < top_k < len(logits):
        logits = np.partition(logits, -top_k)[-top_k:]
        floor = float(logits[0])
    if top_p < 1:
        floor = max(floor, _nucleus_floor(logits, temperature, top_p))
    if min_p > 0:
        floor = max(floor, float(logits.max()) + temperature * math.log(min_p))
    return floor


def relative_weights(logits: FloatArray, temperature: float) -> FloatArray:
    """Return the probabilities, scaled so that the largest is one."""
    sharpness = np.float32(1 / max(temperature, COLDEST))
    return np.asarray(np.exp((logits - logits.max()) * sharpness))


def _processed(logits: FloatArray, sampling: RowSampling) -> FloatArray:
    """Apply the biases, bans, penalties and mask to a copy. Without any, return `logits` itself."""
    processed = logits
    mixed_in, allowed = sampling.mixed_in, sampling.allowed_tokens
    if mixed_in or sampling.biases or sampling.penalties or allowed is not None:
        processed = logits.copy()
        if mixed_in:
            processed[mixed_in.tokens] = np.logaddexp(logits[mixed_in.tokens], mixed_in.values)
        for tokens, values in sampling.biases:
            processed[tokens] += values
        if allowed is not None:
            kept = processed[allowed]
            processed[:] = -np.inf
            processed[allowed] = kept
        if sampling.penalties and not sampling.chain:
            penalize(processed, sampling.penalties)
    if sampling.grammar_mask is None:
        return processed
    bits = np.frombuffer(sampling.grammar_mask, np.uint8)
    mask = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
    masked = np.where(mask, processed, -np.inf)
    return masked if masked.max() > -np.inf else np.where(mask, logits, -np.inf)


def _nucleus_floor(logits: FloatArray, temperature: float, top_p: float) -> float:
    weights = relative_weights(logits, temperature)
    total = float(weights.sum())
    # Even all together, the tokens below this weight fit in what the nucleus leaves out.
    contenders = logits[weights >= (1 - top_p) * total / len(logits)]
    descending = np.sort(contenders)[::-1]
    mass = np.cumsum(relative_weights(descending, temperature), dtype=np.float64)
    return float(descending[min(int(np.searchsorted(mass, top_p * total)), len(mass) - 1)])


def _top(logits: FloatArray, count: int) -> list[int]:
    """Return the likeliest tokens in falling order. Of equal tokens, the lowest id comes first."""
    if not (count := min(count, len(logits))):
        return []
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    order = np.argsort(-logits[contenders], kind="stable")[:count]
    return [int(token) for token in contenders[order]]
