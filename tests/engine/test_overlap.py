"""On a device, a step's outputs are sent while the next step runs, and only if there is one."""

from unittest import mock

import pytest

from outrider import SamplingParams
from outrider.api.errors import EngineError
from outrider.engine.loop import EngineLoop
from outrider.sampling.sampler import Sampler
from outrider.sequence.request import EngineRequest
from tests.support.running import TORCH, engine_of, loaded, random_tokens, wait_until

pytestmark = pytest.mark.torch_backend


@pytest.fixture(scope="module")
def model(target):
    with loaded(target, speculation="off", **TORCH) as model:
        yield model


def submit(engine, listener, max_tokens=4):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    return engine.make_sequences([EngineRequest(random_tokens(5), params)], listener)


def test_samples_are_planned_and_outputs_sent_while_the_device_works(model, monkeypatch):
    engine, events = engine_of(model), []

    def note(owner, name, event):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(event) or original(*a))

    note(model.runner, "_run", "launch")
    note(Sampler, "plan", "plan")
    note(model.runner, "wait", "wait")
    engine.add(submit(engine, lambda _: events.append("send")))
    steps = []
    while not engine.scheduler.idle:
        engine.step()
        steps.append(" ".join(events))
        events.clear()
    assert steps == [
        "launch plan wait send",  # The first token never waits, and nor does the last.
        "launch plan wait",
        "launch plan send wait",
        "launch plan send wait send",
    ]
    assert engine.stats().speculation.steps == 3


def test_an_output_is_not_kept_when_no_pass_follows(model):
    engine, outputs = engine_of(model), []
    engine.add(submission := submit(engine, outputs.append))
    engine.step()
    engine.step()
    submission.cancel()
    engine.step()
    assert engine.scheduler.idle
    assert len(outputs) == 2


def test_a_failure_is_sent_at_once(model):
    engine, outputs = engine_of(model), []
    engine.add(submit(engine, outputs.append))
    engine.step()
    with mock.patch.object(Sampler, "sample", side_effect=EngineError("broken")):
        engine.step()
    assert str(outputs[-1]) == "broken"


def test_committed_tokens_come_before_the_error_of_a_dead_engine(model, monkeypatch):
    engine, outputs = engine_of(model), []
    forward, passes = engine.worker.forward, [0, 1, 1]
    monkeypatch.setattr(engine.worker, "forward", lambda each: 1 / passes.pop() and forward(each))
    EngineLoop(engine).submit(submit(engine, outputs.append))
    wait_until(lambda: outputs and isinstance(outputs[-1], EngineError))
    assert len(outputs) == 3
