"""The engine, stepped by hand."""

from dataclasses import replace
from itertools import count

import pytest

from outrider import SamplingParams
from outrider.engine.engine import Engine
from outrider.engine.job import Job
from outrider.engine.request import Request
from outrider.runner.runner import Runner
from outrider.speculation.speculator import Speculator
from tests.support.running import FakeDrafter, loaded, random_tokens

PARAMS = SamplingParams(temperature=0, ignore_eos=True, logit_bias={0: -100})


class AlwaysWrong(FakeDrafter):
    def __init__(self):
        super().__init__(self._zeros)
        self.proposed = 0

    def _zeros(self, ask):
        self.proposed += ask.limit
        return [0] * ask.limit


@pytest.fixture
def start(target):
    """Gives an engine, and a function that adds a request with a prompt of some length."""
    with loaded(target, speculation="fixed") as model:

        def start(*drafters, pages=500, max_running=64, draft_tokens=15):
            runner = Runner(model.program, replace(model.runner.capacity, pages=pages), 300)
            speculator = Speculator(
                replace(model.speculation, drafters=drafters, max_draft_tokens=draft_tokens), 300
            )
            engine, seeds = Engine(runner, speculator, max_running), count()

            def add(length):
                job = Job(random_tokens(length, seed=next(seeds)), PARAMS)
                request = Request(job, lambda _: None, model.tokenizer, runner, model.backend)
                engine.add(request)
                return request

            return engine, add

        yield start


def test_a_newcomer_prefills_in_small_bites_while_others_go_on(start):
    engine, add = start()
    first = add(300)
    engine.step()
    assert first.state.length == 256
    engine.step()
    second = add(300)
    engine.step()
    assert (first.generated, second.state.length) == (2, 64)


def test_the_batch_is_bounded_and_cancelled_requests_lose_their_place(start):
    engine, add = start(max_running=2)
    requests = [add(5) for _ in range(4)]
    engine.step()
    assert [request.generated for request in requests] == [1, 1, 0, 0]
    requests[0].cancelled = requests[2].cancelled = True
    engine.step()
    assert [request.generated for request in requests] == [1, 2, 0, 1]


def test_preemption_is_the_last_resort_and_keeps_the_order(start):
    engine, add = start(AlwaysWrong(), pages=6, draft_tokens=64)
    requests = [add(10), add(10), add(90)]
    while not engine.scheduler.preemptions:
        engine.step()
    assert len(requests[1].tokens) == 3 * 16 + 1
    assert list(engine.scheduler.waiting) == requests[1:]


def test_little_more_is_drafted_than_a_step_can_verify(start):
    engine, add = start(drafter := AlwaysWrong())
    for _ in range(60):
        add(2)
    engine.step()
    engine.step()
    assert 256 - 60 <= drafter.proposed < 256
