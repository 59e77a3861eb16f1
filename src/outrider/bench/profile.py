"""Measures where the time of a decoding step goes, during the benchmark's own runs."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.backends.cpu.gauges import Gauges
from outrider.backends.cpu.model_runner import CpuPass
from outrider.jit.thread_pool import Ticks
from outrider.service.service import Service
from outrider.speculation.step import Step

PARTS = ("matmuls", "attention", "small_ops", "drafting", "sampling", "python")


@dataclass(frozen=True)
class StepProfile:
    """Gives means over the steps without prefill. The last two are rates inside the matmuls."""

    steps: int
    rows: float
    milliseconds: dict[str, float]
    gigabytes_per_second: float
    gigaproducts_per_second: float


class ClockReading(NamedTuple):
    """Holds running totals: the ticks of each model's kernels, and otherwise seconds."""

    wall: float
    sampling: float
    other_drafters: float
    kernels: list[Ticks]


class ProfiledStep(NamedTuple):
    rows: int
    experts_touched: float
    before: ClockReading
    after: ClockReading


class Instruments:
    """Reads every clock that the engine's work runs on. Only CPU kernels time themselves."""

    def __init__(self, service: Service, runners: Sequence[CpuPass]) -> None:
        self.target, *_ = self._gauges = [Gauges(runner) for runner in runners]
        self._stats, self._draft = service.stats, service.model.draft

    def read(self, sampling: float) -> ClockReading:
        # Of the draft model, only the kernels count. What surrounds them is sampling and Python.
        drafting = self._stats().drafting_seconds
        others = sum(drafting.values()) - (drafting[self._draft.name] if self._draft else 0)
        return ClockReading(
            time.perf_counter(), sampling, others, [g.ticks() for g in self._gauges]
        )

    def seconds_by_part(self, before: ClockReading, after: ClockReading) -> dict[str, float]:
        spans = zip(self._gauges, before.kernels, after.kernels, strict=True)
        parts, *of_drafts = (gauges.seconds_by_part(end - start) for gauges, start, end in spans)
        drafting = parts.get("drafting", 0.0) + sum(sum(each.values()) for each in of_drafts)
        parts["drafting"] = drafting + after.other_drafters - before.other_drafters
        parts["sampling"] = after.sampling - before.sampling
        return parts | {"python": after.wall - before.wall - sum(parts.values())}


def instruments_of(service: Service) -> Instruments | None:
    runners = [each.runner for each in (service.model, service.model.draft) if each]
    on_cpu = [runner for runner in runners if isinstance(runner, CpuPass)]
    return Instruments(service, on_cpu) if on_cpu else None


class Profiler:
    """Observes the engine's steps for one run. A step lasts from the end of the one before."""

    def __init__(self, instruments: Instruments) -> None:
        self.instruments, self._before = instruments, instruments.read(0.0)
        self._sampling_seconds: dict[object, float] = {}
        self.steps: list[ProfiledStep] = []

    def __call__(self, step: Step) -> None:
        """Only take readings, since the time that this takes is a part of the next step."""
        for each in step.scheduled:
            sampler = each.sequence.sampler
            self._sampling_seconds[sampler] = sampler.seconds
        now = self.instruments.read(sum(self._sampling_seconds.values()))
        if all(each.decoding for each in step.scheduled):
            rows = sum(each.rows + each.draft_rows for each in step.scheduled)
            self.steps.append(ProfiledStep(rows, step.experts_touched, self._before, now))
        self._before = now


def profile_of(profilers: Sequence[Profiler]) -> StepProfile | None:
    """Return None if every step had some prefill, or the CPU has no clock for its kernels."""
    steps = [step for profiler in profilers for step in profiler.steps]
    seconds = [p.instruments.seconds_by_part(s.before, s.after) for p in profilers for s in p.steps]
    if not any(each["matmuls"] for each in seconds):
        return None
    rows = statistics.fmean(step.rows for step in steps)
    experts = statistics.fmean(step.experts_touched for step in steps)
    mean = {part: statistics.fmean(each[part] for each in seconds) for part in PARTS}
    target = profilers[0].instruments.target
    return StepProfile(
        steps=len(steps),
        rows=rows,
        milliseconds={part: 1000 * mean[part] for part in PARTS},
        gigabytes_per_second=target.bytes_read(experts) / mean["matmuls"] / 1e9,
        gigaproducts_per_second=rows * target.multiply_adds_per_row / mean["matmuls"] / 1e9,
    )
