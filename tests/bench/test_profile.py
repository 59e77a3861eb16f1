"""The parts of a step."""

from types import SimpleNamespace

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.bench.cases import Case
from outrider.bench.local import LocalContender
from outrider.bench.profile import ClockReading, instruments_of, profile_of
from tests.support.running import FakeDrafter, random_tokens, serving

PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)


def profile(service):
    contender = LocalContender("ours", service, PARAMS, instruments_of(service))
    run = contender.run([Case("", random_tokens(300))])
    service.close()  # The last step is noted after its reply has gone out.
    return profile_of([run.profiler])


def test_every_kernel_of_a_decoding_step_is_in_some_part(target):
    with serving(target, speculation="off") as service:
        result = profile(service)
    assert (result.steps, result.rows) == (5, 1)
    assert [part for part, spent in result.milliseconds.items() if spent <= 0] == ["drafting"]


def test_a_drafter_without_kernels_counts_as_drafting(target):
    with serving(target, [FakeDrafter(lambda query: [0])], speculation="fixed") as service:
        result = profile(service)
    assert (result.rows > 1, result.milliseconds["drafting"] > 0) == (True, True)


def test_each_clock_goes_to_its_part_and_the_rest_to_python(target, draft, monkeypatch):
    """One tick is one second here."""
    gauges = SimpleNamespace(seconds_by_part=lambda ticks: {"matmuls": ticks, "drafting": 1})
    monkeypatch.setattr("outrider.bench.profile.Gauges", lambda runner: gauges)
    with serving(target, draft=str(draft)) as service:
        instruments = instruments_of(service)
    before = ClockReading(wall=1000, sampling=1, other_drafters=2, kernels=[3, 4])
    after = ClockReading(wall=2000, sampling=11, other_drafters=22, kernels=[303, 44])
    parts = instruments.seconds_by_part(before, after)
    assert parts == {"matmuls": 300, "drafting": 1 + 41 + 20, "sampling": 10, "python": 628}


def test_kernels_are_sorted_into_parts_and_weights_are_counted(target):
    with serving(target, speculation="off") as service:
        gauges, kernels = instruments_of(service).target, service.model.runner.table.kernels
    one_each = gauges.seconds_by_part(np.ones(len(kernels)))
    calls = {part: seconds / one_each["attention"] * 6 for part, seconds in one_each.items()}
    assert calls == pytest.approx({"matmuls": 9, "attention": 6, "small_ops": 11})
    assert gauges.multiply_adds_per_row == 128 * (2 * (256 + 128 + 3 * 256) + 320)
    assert gauges.weight_bytes == gauges.multiply_adds_per_row * 34 / 32
