"""The parts of a step. Delays are planted, so that each must show up in its own part."""

import time

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.bench.cases import Case
from outrider.bench.local import LocalContender
from outrider.bench.profile import Instruments, profile_of
from outrider.engine.sequence import Request
from outrider.sampling.sampler import Sampler
from tests.support.running import FakeDrafter, random_tokens, serving

PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
DELAY_MILLISECONDS = 20


def profile(service):
    instruments = Instruments(service)
    run = LocalContender("ours", service, PARAMS, instruments).run([Case("", random_tokens(300))])
    service.close()  # the last step is noted after its reply has gone out
    return profile_of([run.profiler], instruments.target)


def delayed(function):
    def slow(*arguments):
        time.sleep(DELAY_MILLISECONDS / 1000)
        return function(*arguments)

    return slow


def test_every_kernel_of_a_decoding_step_is_in_some_part(target):
    with serving(target, speculation="off") as service:
        result = profile(service)
    assert (result.steps, result.rows) == (5, 1)
    assert [part for part, spent in result.milliseconds.items() if spent <= 0] == ["drafting"]


@pytest.mark.parametrize(
    ("part", "owner", "method"),
    [
        ("sampling", Sampler, "_choose"),
        ("drafting", FakeDrafter, "propose"),
        ("python", Request, "_commit"),
    ],
)
def test_time_is_put_where_it_went(target, monkeypatch, part, owner, method):
    monkeypatch.setattr(owner, method, delayed(getattr(owner, method)))
    with serving(target, [FakeDrafter(lambda ask: [0])], speculation="fixed") as service:
        milliseconds = profile(service).milliseconds
    assert milliseconds[part] >= DELAY_MILLISECONDS * 4 / 5  # the last token needs no draft
    assert min(milliseconds.values()) > 0


def test_kernels_are_sorted_into_parts_and_weights_are_counted(target):
    with serving(target, speculation="off") as service:
        gauges, kernels = Instruments(service).target, service.model.runner.table.kernels
    one_each = gauges.seconds_by_part(np.ones(len(kernels)))
    calls = {part: seconds / one_each["attention"] * 6 for part, seconds in one_each.items()}
    assert calls == pytest.approx({"matmuls": 9, "attention": 6, "small_ops": 11})
    assert gauges.products_per_row == 128 * (2 * (256 + 128 + 3 * 256) + 320)
    assert gauges.weight_bytes == gauges.products_per_row * 34 / 32
