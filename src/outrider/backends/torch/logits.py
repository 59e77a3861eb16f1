"""A step's output rows on the device. Only their samples are copied to the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch.nn import functional

from outrider.backends import reference
from outrider.backends.host_sampling import sample_on_host
from outrider.backends.row_sampling import RowSampling, Sample, SamplingRun
from outrider.backends.step import SegmentOutput, StepInput, output_rows
from outrider.backends.torch.device import Device
from outrider.backends.torch.sampling import BatchSampler, read_sample
from outrider.models.heads.readout import Readout
from outrider.system.arrays import FloatArray

# Sampling takes some 40 bytes for each logit, so it goes through this many at a time.
_LOGITS_AT_ONCE = 4 << 20
_NOT_A_DRAFT = -(2**31)


def sample_on_device(step: StepInput, logits: "DeviceLogits") -> list[SegmentOutput]:
    """Return each segment's output, given the output rows of the whole step."""
    if step.readout and (step.readout.selector or step.readout.clusters):
        return sample_on_host(step, _shortlist(logits, step.readout), reference.draw)
    places = output_rows(step.segments)
    runs = [
        [replace(sampling, row=own.start + sampling.row) for sampling in run]
        for segment, own in zip(step.segments, places, strict=True)
        for run in segment.sampling
    ]
    try:
        samples = iter(logits.sample_runs(runs))
    except Exception:
        # Each run is tried alone when it is read, so a fault ends only the request that has it.
        logits.device.wait()
        samples = map(logits.sample, runs)
    return [
        SegmentOutput(
            [next(samples) for _ in segment.sampling], replace(logits, rows=logits.rows[own])
        )
        for segment, own in zip(step.segments, places, strict=True)
    ]


@dataclass(frozen=True)
class DeviceLogits:
    """Output rows on a device. `token_map` is the readout's reduced vocabulary, on the device."""

    device: Device
    rows: torch.Tensor
    readout: Readout | None = None
    token_map: torch.Tensor | None = None

    def sample(self, run: SamplingRun) -> Iterator[Sample]:
        yield from self.sample_runs([run])[0]

    def sample_runs(self, runs: Sequence[SamplingRun]) -> list[Iterator[Sample]]:
        """Sample every row, accept or reject the draft tokens, and wait for the device once."""
        rows = [sampling for run in runs for sampling in run]
        with self.device.current():
            results = self.device.download(self._accepted(runs, rows)) if rows else torch.empty(0)
            self.device.wait()
        remaining = zip(rows, results.tolist(), strict=True)
        return [
            iter([read_sample(result, row) for row, (reached, *result) in own if reached])
            for own in (islice(remaining, len(run)) for run in runs)
        ]

    def retain(self, row: int) -> "DeviceLogits":
        return replace(self, rows=self.rows[row, None].clone())

    def to_host(self) -> FloatArray:
        with self.device.current():
            rows = self.device.download(self.rows)
            self.device.wait()
        return rows.numpy()

    def _accepted(self, runs: Sequence[SamplingRun], rows: Sequence[RowSampling]) -> torch.Tensor:
        """Return each row's result, after a column that is 1 unless an earlier row rejected it."""
        top = min(max(row.logprobs or 0 for row in rows), rows[0].vocab_size)
        count = max(_LOGITS_AT_ONCE // rows[0].vocab_size, 1)
        slabs = (rows[at : at + count] for at in range(0, len(rows), count))
        results = torch.cat(
            [BatchSampler(self.device, self._logits(slab), slab).results(top) for slab in slabs]
        )
        lengths = np.array([len(run) for run in runs])
        drafts = [_NOT_A_DRAFT if row.draft_token is None else row.draft_token for row in rows]
        run_starts = np.repeat(lengths.cumsum() - lengths, lengths)
        draft, run_start = self.device.upload(np.array([drafts, run_starts]))
        rejects = ((draft != _NOT_A_DRAFT) & (draft != results[:, 0])).long()
        rejections_before = rejects.cumsum(0) - rejects
        reached = rejections_before == rejections_before[run_start]
        return torch.cat([reached[:, None], results], 1)

    def _logits(self, rows: Sequence[RowSampling]) -> torch.Tensor:
        """Do what `Readout.logits` does, and cut or pad the result to the sampler's vocabulary."""
        numbers = np.array([sampling.row for sampling in rows])
        logits, vocab_size = self.rows[self.device.upload(numbers)], rows[0].vocab_size
        if readout := self.readout:
            logits = logits[:, : readout.logit_count] * readout.multiplier
            if readout.softcap:
                logits = (logits / readout.softcap).tanh() * readout.softcap
            if self.token_map is not None:
                spread = logits.new_full((len(rows), readout.vocab_size), -math.inf)
                logits = spread.index_copy_(1, self.token_map, logits)
        return functional.pad(logits, (0, vocab_size - logits.shape[1]), value=-math.inf)


def _shortlist(logits: DeviceLogits, readout: Readout) -> FloatArray:
    """Copy the few numbers that a readout with clusters or a selector needs to the host.

    Such a readout keeps its tables on the host, and gives logits to only a shortlist of tokens.
    """
    if not readout.selector:  # A row holds the clusters' scores and a hidden state.
        return logits.to_host()
    device, rows = logits.device, logits.rows
    count = min(readout.logit_count, readout.vocab_size)
    best = rows[:, :count].topk(min(readout.selector.candidates, count))
    parts = best.indices, best.values, rows[:, readout.logit_count :]
    tokens, values, features = (device.download(part).numpy() for part in parts)
    device.wait()
    sparse = np.full(rows.shape, -np.inf, np.float32)
    np.put_along_axis(sparse, tokens, values, axis=1)
    sparse[:, readout.logit_count :] = features
    return sparse
