"""Where the time of a decoding step goes, taken from the benchmark's own runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from outrider.backends.cpu.gauges import Gauges
from outrider.backends.cpu.model_runner import CpuPass
from outrider.jit.thread_pool import Ticks
from outrider.sampling.sampler import Sampler
from outrider.service.service import Service
from outrider.speculation.step import Step

PARTS = ("matmuls", "attention", "small_ops", "drafting", "sampling", "python")


@dataclass(frozen=True)
class StepProfile:
    """Means over the steps without prefill. The last two figures are rates inside the matmuls."""

    steps: int
    rows: float
    milliseconds: dict[str, float]
    gigabytes_per_second: float
    gigaproducts_per_second: float


class _Reading(NamedTuple):
    wall: float
    target: Ticks
    draft: Ticks | None
    drafters: Mapping[str, float]


class Instruments:
    """Every clock that the service's work runs on."""

    def __init__(self, service: Service) -> None:
        model = service.model
        self.target = Gauges(cast(CpuPass, model.runner))
        self._draft = Gauges(cast(CpuPass, model.draft.runner)) if model.draft else None
        self._draft_name = model.draft.name if model.draft else None
        self._speculator = service.loop.engine.speculator

    def read(self) -> _Reading:
        draft = self._draft.ticks() if self._draft else None
        drafters = self._speculator.drafting_seconds
        return _Reading(time.perf_counter(), self.target.ticks(), draft, drafters)

    def seconds_by_part(
        self, before: _Reading, after: _Reading, sampling: float
    ) -> dict[str, float]:
        # Of the draft model, only the passes count. What surrounds them is sampling and Python.
        others = after.drafters.keys() - {self._draft_name}
        drafting = sum(after.drafters[name] - before.drafters[name] for name in others)
        if self._draft and after.draft is not None and before.draft is not None:
            drafting += sum(self._draft.seconds_by_part(after.draft - before.draft).values())
        parts = self.target.seconds_by_part(after.target - before.target)
        parts |= {"drafting": drafting + parts.get("drafting", 0.0), "sampling": sampling}
        return parts | {"python": after.wall - before.wall - sum(parts.values())}


def instruments_of(service: Service) -> Instruments | None:
    """None unless the CPU back end was loaded, since only its kernels time themselves."""
    return Instruments(service) if isinstance(service.model.runner, CpuPass) else None


class Profiler:
    """The engine's observer for one run. A step lasts from the end of the one before."""

    def __init__(self, instruments: Instruments) -> None:
        self._instruments = instruments
        self._before = instruments.read()
        self._sampling_before: defaultdict[Sampler, float] = defaultdict(float)
        self.experts_touched: list[float] = []
        self._steps: list[tuple[_Reading, _Reading, float, int]] = []

    def __call__(self, step: Step) -> None:
        """It only takes readings, since its own time is a part of the step."""
        now, sampling, rows = self._instruments.read(), 0.0, 0
        for bid in step.bids:
            sampler = bid.track.subject.sampler
            sampling += sampler.seconds - self._sampling_before[sampler]
            self._sampling_before[sampler] = sampler.seconds
            rows += bid.rows + bid.verified
        if all(bid.decoding for bid in step.bids):
            self._steps.append((self._before, now, sampling, rows))
            self.experts_touched.append(step.experts_touched)
        self._before = now

    def steps(self) -> list[tuple[int, dict[str, float]]]:
        """Each one's rows, and its seconds by part."""
        return [
            (rows, self._instruments.seconds_by_part(before, after, sampling))
            for before, after, sampling, rows in self._steps
        ]


def profile_of(profilers: Sequence[Profiler], target: Gauges) -> StepProfile | None:
    """None if every step had some prefill in it, or the processor has no clock for its kernels."""
    steps = [step for profiler in profilers for step in profiler.steps()]
    if not any(seconds["matmuls"] for _, seconds in steps):
        return None
    rows = statistics.fmean(rows for rows, _ in steps)
    experts = statistics.fmean(n for profiler in profilers for n in profiler.experts_touched)
    mean = {part: statistics.fmean(seconds[part] for _, seconds in steps) for part in PARTS}
    return StepProfile(
        steps=len(steps),
        rows=rows,
        milliseconds={part: 1000 * mean[part] for part in PARTS},
        gigabytes_per_second=target.bytes_read(experts) / mean["matmuls"] / 1e9,
        gigaproducts_per_second=rows * target.products_per_row / mean["matmuls"] / 1e9,
    )
