"""A step's output rows on the device. Only their samples are copied to the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice

import numpy as np
import torch
from torch.nn import functional

from outrider.backends import reference
from outrider.backends.host_sampling import HostLogits, sample_on_host
from outrider.backends.row_sampling import RowSampling, Sample, SamplingRun
from outrider.backends.step import Batch, SegmentOutput, StepInput, output_rows
from outrider.backends.torch.device import Device
from outrider.backends.torch.sampling import BatchSampler, read_sample
from outrider.models.heads.readout import Readout
from outrider.system.arrays import FloatArray

# Sampling takes some 40 bytes for each logit, so it goes through this many at a time.
_LOGITS_AT_ONCE = 4 << 20


def sample_on_device(step: StepInput, logits: "DeviceLogits") -> list[SegmentOutput]:
    """Return each segment's output, given the output rows of the whole step."""
    if step.readout and (step.readout.selector or step.readout.clusters):
        return sample_on_host(step, _shortlist(logits, step.readout), reference.draw)
    samples = StepSamples(step.segments, logits)
    logits.device.wait()
    return samples.outputs


class StepSamples:
    """Queues the sampling of a whole step. Its `outputs` may be read after the device's `wait`."""

    def __init__(self, batch: Batch, logits: "DeviceLogits") -> None:
        places, sampling = output_rows(batch), [list(segment.sampling) for segment in batch]
        runs, numbers, self._last_rows = list[SamplingRun](), list[int](), list[int]()
        for own_runs, own in zip(sampling, places, strict=True):
            runs += own_runs
            numbers += [own.start + row.row for run in own_runs for row in run]
            self._last_rows.append(len(numbers) - 1)
        self._device = logits.device
        handles = [replace(logits, rows=logits.rows[own]) for own in places]
        try:
            self._queued: _QueuedRuns | None = _QueuedRuns(logits, runs, numbers)
            samples = iter(self._queued.samples())
        except Exception:
            # Each run is tried alone when it is read, so a fault ends only the request that has it.
            self._queued = None
            pairs = zip(handles, sampling, strict=True)
            samples = (handle.sample(run) for handle, own_runs in pairs for run in own_runs)
        self.outputs = [
            SegmentOutput(list(islice(samples, len(own_runs))), handle)
            for own_runs, handle in zip(sampling, handles, strict=True)
        ]

    def last_tokens(self, segments: Sequence[int]) -> torch.Tensor:
        """Return, on the device, the token that the last row of each of these segments drew."""
        if self._queued is None:
            raise ValueError("a pass cannot follow one whose sampling has failed")
        rows = index_of([self._last_rows[segment] for segment in segments], self._device)
        return self._queued.results[rows, 0]


class _QueuedRuns:
    """Samples the rows of some runs, which lie at `numbers` in the logits, without waiting."""

    def __init__(
        self, logits: "DeviceLogits", runs: Sequence[SamplingRun], numbers: Sequence[int]
    ) -> None:
        self._runs = runs
        if rows := [sampling for run in runs for sampling in run]:
            self.results = logits.results(rows, numbers)
            self._downloaded = logits.device.download(self.results)

    def samples(self) -> list[Iterator[Sample]]:
        firsts = accumulate(map(len, self._runs), initial=0)
        return list(map(self._read, self._runs, firsts))

    @cached_property
    def _on_host(self) -> list[list[float]]:
        return self._downloaded.tolist()

    def _read(self, run: SamplingRun, first: int) -> Iterator[Sample]:
        for number, sampling in enumerate(run, start=first):
            yield (sample := read_sample(self._on_host[number], sampling))
            if sampling.draft_token not in (None, sample.token):
                return


@dataclass(frozen=True)
class DeviceLogits:
    """Output rows on a device. `token_map` is the readout's reduced vocabulary, on the device."""

    device: Device
    rows: torch.Tensor
    readout: Readout | None = None
    token_map: torch.Tensor | None = None

    def sample(self, run: SamplingRun) -> Iterator[Sample]:
        if not any(row.post_sampling or (row.chain and not row.from_drafter) for row in run):
            yield from self.sample_runs([run])[0]
            return
        rows = replace(self, rows=self.rows[index_of([row.row for row in run], self.device)])
        renumbered = [replace(row, row=number) for number, row in enumerate(run)]
        yield from HostLogits(rows.to_host(), reference.draw, self.readout).sample(renumbered)

    def sample_runs(self, runs: Sequence[SamplingRun]) -> list[Iterator[Sample]]:
        """Sample every row, and wait for the device once."""
        with self.device.current():
            queued = _QueuedRuns(self, runs, [sampling.row for run in runs for sampling in run])
            self.device.wait()
        return queued.samples()

    def retain(self, row: int) -> "DeviceLogits":
        return replace(self, rows=self.rows[row, None].clone())

    def to_host(self) -> FloatArray:
        with self.device.current():
            rows = self.device.download(self.rows)
            self.device.wait()
        return rows.numpy()

    def results(self, rows: Sequence[RowSampling], numbers: Sequence[int]) -> torch.Tensor:
        """Queue the sampling of the rows with these numbers, and return `BatchSampler.results`."""
        if min(numbers) < 0 or max(numbers) >= len(self.rows):
            raise ValueError("a sampling rule names a row that the step lacks")
        vocab_size = rows[0].vocab_size
        top = min(max(row.runners_up or row.logprobs or 0 for row in rows), vocab_size)
        count, slabs = max(_LOGITS_AT_ONCE // vocab_size, 1), []
        for at in range(0, len(rows), count):
            logits = self._logits(numbers[at : at + count], vocab_size)
            slabs.append(BatchSampler(self.device, logits, rows[at : at + count]).results(top))
        return torch.cat(slabs) if len(slabs) > 1 else slabs[0]

    def _logits(self, numbers: Sequence[int], vocab_size: int) -> torch.Tensor:
        """Do what `Readout.logits` does, and cut or pad the result to the sampler's vocabulary.

        Each operation is a launch, so those that would change nothing are left out. The result may
        be a view of the rows themselves.
        """
        logits = self.rows[index_of(numbers, self.device)]
        if readout := self.readout:
            logits = logits[:, : readout.logit_count]
            if readout.multiplier != 1:
                logits = logits * readout.multiplier
            if readout.softcap:
                logits = (logits / readout.softcap).tanh() * readout.softcap
            if self.token_map is not None:
                spread = logits.new_full((len(numbers), readout.vocab_size), -math.inf)
                logits = spread.index_copy_(1, self.token_map, logits)
        if missing := vocab_size - logits.shape[1]:
            logits = functional.pad(logits, (0, missing), value=-math.inf)
        return logits.contiguous()


def index_of(numbers: Sequence[int], device: Device) -> torch.Tensor | slice:
    """Return an index for these rows. Most often they are neighbours, and need no upload."""
    if list(numbers) == list(range(numbers[0], stop := numbers[-1] + 1)):
        return slice(numbers[0], stop)
    return device.upload(np.array(numbers))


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
