"""The parts of a step. Delays are planted, so that each must show up in its own part."""

import time

import pytest

from outrider import SamplingParams
from outrider.bench.cases import Case
from outrider.bench.local import LocalContender
from outrider.bench.profile import Instruments, profile_of
from outrider.engine.request import Request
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
