"""Samples a batch of rows on the device, with the rules of `backends.host_sampling`.

A row's sample must not depend on its neighbours, but PyTorch orders a sum of floats by the shape
of the batch. So probabilities are summed as fixed-point integers, which add up alike in any order.
Nothing here reads a tensor's values on the host, so all of it is queued behind the forward pass.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch.nn import functional

from outrider.backends.row_sampling import (
    COLDEST,
    Bias,
    Cutoffs,
    RowSampling,
    Sample,
    TokenArray,
)
from outrider.backends.torch.device import Device
from outrider.backends.torch.kernels import DrawSettings
from outrider.system.arrays import ceil_div

# The likeliest token weighs this much, so four million tokens cannot overflow an int64.
_UNIT_WEIGHT = 2.0**40
_NO_CUTOFFS = Cutoffs(top_k=0, top_p=1.0, min_p=0.0, temperature=1.0)


class BatchSampler:
    """Samples row i of `logits` as `rows[i]` says."""

    def __init__(self, device: Device, logits: torch.Tensor, rows: Sequence[RowSampling]) -> None:
        self._device, self._logits, self._rows = device, logits, rows
        self._vocab_size = logits.shape[1]

    def results(self, further: int) -> torch.Tensor:
        """Return a row of float64 for each sample, in the form that `read_sample` takes.

        It ends in `further` tokens, each with a figure: the likeliest, or a drafter's runners-up.
        """
        logits, rows, processed = self._logits, self._rows, self._processed()
        floors = self._floors(processed) if any(r.cutoffs and r.temperature for r in rows) else None
        settings = self._device.upload(np.array(list(map(_settings, rows))).astype(np.int32))
        drawn = self._device.kernels.draw(logits, processed, floors, settings)
        results = functional.pad(drawn, (0, 1 + 2 * further))
        if count := min(max(row.runners_up for row in rows), further):
            last, left = drawn, processed.clone()
            for column in range(3, 3 + 2 * count, 2):
                left.scatter_(1, last[:, :1].long().clamp(min=0), -math.inf)
                last = self._device.kernels.draw(logits, left, None, settings)
                results[:, column : column + 2] = last
        if all(row.logprobs is None for row in rows):
            return results
        scored = results.clone() if count else results
        total = self._weights(logits, [1.0] * len(rows)).sum(1, keepdim=True).double()
        log_total = logits.amax(1, keepdim=True) + (total / _UNIT_WEIGHT).log()
        scored[:, 3::2] = top = _top(logits, further)
        tokens = torch.cat([drawn[:, :1].long().clamp(min=0), top], 1)
        scored[:, 2::2] = logits.gather(1, tokens) - log_total
        return (
            results.where(self._column(row.from_drafter for row in rows), scored)
            if count
            else scored
        )

    def _processed(self) -> torch.Tensor:
        if not any(map(_changes_logits, rows := self._rows)):
            return self._logits
        processed = self._logits.clone(memory_format=torch.contiguous_format)
        flat = processed.view(-1)
        if any(row.mixed_in for row in rows):
            places, values = self._uploaded([row.mixed_in for row in rows])
            flat[places] = flat[places].logaddexp(values)
        # Each row's first bias, then each row's second: a float sum depends on its order.
        for biases in zip_longest(*(row.biases for row in rows)):
            places, values = self._uploaded(biases)
            flat[places] += values
        if any(row.allowed_tokens is not None for row in rows):
            banned = self._column(row.allowed_tokens is not None for row in rows)
            banned = banned.repeat(1, self._vocab_size)
            banned.view(-1).index_fill_(0, self._places(row.allowed_tokens for row in rows), False)
            processed.masked_fill_(banned, -math.inf)
        if any(row.penalties for row in rows):
            self._penalize(flat)
        if all(row.grammar_mask is None for row in rows):
            return processed
        banned = self._banned_by_grammar()
        processed.masked_fill_(banned, -math.inf)
        has_grammar = self._column(row.grammar_mask is not None for row in rows)
        stuck = has_grammar & ~(processed.amax(1, keepdim=True) > -math.inf)
        return torch.where(stuck, self._logits.masked_fill(banned, -math.inf), processed)

    def _uploaded(self, biases: Sequence[Bias | None]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the places and the values of one bias for each row."""
        values = [np.broadcast_to(bias.values, len(bias.tokens)) for bias in biases if bias]
        places = self._places(bias.tokens if bias else None for bias in biases)
        return places, self._device.upload(np.concatenate(values, dtype=np.float32))

    def _penalize(self, flat: torch.Tensor) -> None:
        penalties = [row.penalties for row in self._rows]
        seen = self._places(each.seen if each else None for each in penalties)
        counted = self._places(each.counted if each else None for each in penalties)
        counts = torch.zeros_like(flat, dtype=torch.int32)
        times = counts.index_add_(0, counted, torch.ones_like(counted, dtype=torch.int32))[seen]
        sizes = [(p.repetition, p.frequency, p.presence) if p else (1, 0, 0) for p in penalties]
        by_row = self._device.upload(np.array(sizes, np.float64))
        scale, frequency, presence = by_row[seen // self._vocab_size].unbind(1)
        values = flat[seen]
        values = torch.where(values > 0, values / scale.float(), values * scale.float())
        flat[seen] = (values - frequency.float() * times - presence * (times > 0)).float()

    def _banned_by_grammar(self) -> torch.Tensor:
        size = ceil_div(self._vocab_size, 8)
        masks = (b"\xff" * size if r.grammar_mask is None else r.grammar_mask for r in self._rows)
        packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
        bytes_ = self._device.upload(np.frombuffer(packed, np.uint8)).view(-1, size, 1)
        bits = bytes_ >> torch.arange(8, dtype=torch.uint8, device=bytes_.device)
        return (bits & 1 == 0).flatten(1)[:, : self._vocab_size]

    def _floors(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each row's lowest logit that top-k, top-p and min-p all keep."""
        cutoffs, size = [row.cutoffs or _NO_CUTOFFS for row in self._rows], self._vocab_size
        margins = (c.temperature * math.log(c.min_p) if c.min_p else -math.inf for c in cutoffs)
        floors = (logits.amax(1, keepdim=True) + self._column(margins)).float()
        # How many of each row's logits have to be ranked. A top-k spares sorting them all.
        counts = [c.top_k if 0 < c.top_k < size else size * (c.top_p < 1) for c in cutoffs]
        if not any(counts):
            return floors
        ranked, count = logits.topk(max(counts)).values, self._column(counts)
        weights = self._weights(ranked, [each.temperature for each in cutoffs])
        mass = (weights * (torch.arange(max(counts), device=count.device) < count)).cumsum(1)
        top_p = self._column(float(each.top_p) for each in cutoffs)
        nucleus = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        last = nucleus.where(top_p < 1, size).minimum(count - 1)
        return floors.maximum(ranked.gather(1, last.clamp(min=0))).where(count > 0, floors)

    def _weights(self, logits: torch.Tensor, temperatures: Sequence[float]) -> torch.Tensor:
        """Return the probabilities as integers, scaled so that the largest is `_UNIT_WEIGHT`."""
        sharpness = self._column(1 / max(each, COLDEST) for each in temperatures).float()
        relative = ((logits - logits.amax(1, keepdim=True)) * sharpness).exp()
        return (relative * _UNIT_WEIGHT).long()

    def _column(self, values: Iterable[float]) -> torch.Tensor:
        return self._device.upload(np.array(list(values))[:, None])

    def _places(self, tokens_by_row: Iterable[TokenArray | None]) -> torch.Tensor:
        """Return the indexes of each row's tokens in the flattened logits."""
        places = []
        for row, tokens in enumerate(tokens_by_row):
            if tokens is not None:
                # On a GPU, one index out of range would end every later step too.
                if not ((tokens >= 0) & (tokens < self._vocab_size)).all():
                    raise ValueError("a sampling rule names a token that the model lacks")
                places.append(row * self._vocab_size + tokens)
        return self._device.upload(np.concatenate(places))


def _changes_logits(row: RowSampling) -> bool:
    masks = row.allowed_tokens is not None or row.grammar_mask is not None
    return bool(masks or row.mixed_in or row.biases or row.penalties)


def _settings(row: RowSampling) -> DrawSettings:
    return DrawSettings(
        key_low=row.noise_key & 0xFFFFFFFF,
        key_high=row.noise_key >> 32,
        temperature=int(np.float32(row.temperature).view(np.int32)),
        forced_token=-1 if row.forced_token is None else row.forced_token,
        from_drafter=row.from_drafter,
    )


def read_sample(result: Sequence[float], sampling: RowSampling) -> Sample:
    """Read one row of `BatchSampler.results`."""
    token, probability, logprob, *top = result
    further = list(zip(map(int, top[::2]), top[1::2], strict=True))
    if token >= 0 and sampling.from_drafter:
        runners_up = tuple(each for each in further[: sampling.runners_up] if each[0] >= 0)
        return Sample(int(token), probability, runners_up=runners_up)
    if token < 0 or sampling.logprobs is None:
        return Sample(int(token))
    return Sample(int(token), logprob=logprob, top_logprobs=further[: sampling.logprobs])


def _top(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Return the likeliest tokens in falling order. Of equal tokens, the lowest id comes first.

    `topk` may return ties in any order, so it ranks integers that hold the logit and then the id.
    """
    bits = (logits + 0.0).view(torch.int32).long()  # The sum turns -0.0 into 0.0.
    ordered = bits.where(bits >= 0, bits ^ 0x7FFFFFFF)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    return ((ordered << 32) - tokens).topk(count).indices
