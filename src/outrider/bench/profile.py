"""Where the time of a decoding step goes, taken from the benchmark's own runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.backends.cpu.gauges import Gauges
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


class Instruments:
    """Every clock that the service's work runs on."""

    def __init__(self, service: Service) -> None:
        model = service.model
        self.target = Gauges(model.program)
        self._draft = model.draft and (model.draft.name, Gauges(model.draft.program))
        self._speculator = service.loop.engine.speculator

    def read(self) -> dict[str, float]:
        drafting: dict[str, float] = dict(self._speculator.drafting_seconds)
        if self._draft:  # what surrounds its passes is sampling and Python
            name, gauges = self._draft
            drafting[name] = sum(gauges.seconds_spent().values())
        others = {"drafting": sum(drafting.values()), "wall": time.perf_counter()}
        return self.target.seconds_spent() | others


class Profiler:
    """The engine's observer for one run. A step lasts from the end of the one before."""

    def __init__(self, instruments: Instruments) -> None:
        self.steps: list[dict[str, float]] = []
        self._instruments = instruments
        self._before = instruments.read()
        self._sampling_before: defaultdict[Sampler, float] = defaultdict(float)

    def __call__(self, step: Step) -> None:
        now, sampling = self._instruments.read(), 0.0
        for sampler in (bid.track.subject.sampler for bid in step.bids):
            sampling += sampler.seconds - self._sampling_before[sampler]
            self._sampling_before[sampler] = sampler.seconds
        if all(bid.decoding for bid in step.bids):
            spent = {clock: seconds - self._before[clock] for clock, seconds in now.items()}
            wall = spent.pop("wall")
            spent |= {"sampling": sampling, "python": wall - sampling - sum(spent.values())}
            self.steps.append(spent | {"rows": step.load(with_drafts=True).rows})
        self._before = now


def profile_of(profilers: Sequence[Profiler], target: Gauges) -> StepProfile | None:
    """None if every step had some prefill in it, or the processor has no clock for its kernels."""
    steps = [step for profiler in profilers for step in profiler.steps]
    if not any(step["matmuls"] for step in steps):
        return None
    mean = {key: statistics.fmean(step[key] for step in steps) for key in steps[0]}
    return StepProfile(
        steps=len(steps),
        rows=mean["rows"],
        milliseconds={part: 1000 * mean[part] for part in PARTS},
        gigabytes_per_second=target.weight_bytes / mean["matmuls"] / 1e9,
        gigaproducts_per_second=mean["rows"] * target.products_per_row / mean["matmuls"] / 1e9,
    )
