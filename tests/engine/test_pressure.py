"""Too few pages, cancellation and failures."""

import asyncio
import contextlib
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from outrider import EngineError, SamplingParams
from outrider.sampling.sampler import Sampler
from outrider.sequence.request import EngineRequest
from outrider.service.service import Service
from outrider.speculation.drafters.interface import Proposal
from outrider.worker.model_worker import ModelWorker
from tests.support.checkpoints import write_folder
from tests.support.running import FakeDrafter, essence, loaded, random_tokens, serving, wait_until

PARAMS = SamplingParams(max_tokens=60, temperature=0.8, seed=5, logprobs=1, ignore_eos=True)
PROMPTS = [random_tokens(10 + 7 * i, seed=i) for i in range(6)]


@pytest.fixture(scope="module")
def plain(target):
    with serving(target, speculation="off") as service:
        return [essence(service.complete([prompt], PARAMS)[0]) for prompt in PROMPTS]


def text_of(outputs):
    return "".join(output.chunk.text for output in outputs)


def all_pages_free(service):
    workers = [service.model.worker, service.model.speculation.drafters[-1].worker]
    return all(worker.pages.free == worker.pages.size for worker in workers)


@pytest.mark.parametrize("pages", [7, 9, 14])
def test_preempted_requests_resume_exactly(target, draft, plain, pages):
    with loaded(target, draft=str(draft), speculation="fixed", max_model_len=112) as model:
        capacity = replace(model.worker.capacity, pages=pages)
        cramped = ModelWorker(model.runner, capacity, model.worker.vocab_size)
        with contextlib.closing(Service(replace(model, worker=cramped))) as service:
            assert list(map(essence, service.complete(PROMPTS, PARAMS))) == plain
            assert service.loop.engine.scheduler.preemptions > 0
            assert all_pages_free(service)


def test_queued_requests_get_their_own_replies(target, plain):
    with serving(target, max_running_requests=2) as service:
        assert list(map(essence, service.complete(PROMPTS, PARAMS))) == plain


def test_staggered_requests_get_their_own_replies(target, draft, plain):
    with serving(target, draft=str(draft)) as service:
        streams = [service.generate([prompt], PARAMS) for prompt in PROMPTS]
        firsts = [next(stream) for stream in streams]
        for first, stream, expected in zip(firsts, streams, plain, strict=True):
            assert text_of([first, *stream]) == expected[0]


def test_closing_a_stream_frees_its_pages_early(tmp_path):
    folder = write_folder(tmp_path, max_position_embeddings=200_000)
    with serving(folder, draft=str(folder), speculation="fixed") as service:
        stream = service.generate(PROMPTS[:1], replace(PARAMS, max_tokens=None))
        next(stream), next(stream)
        [sequence] = service.loop.engine.scheduler.running
        stream.close()
        wait_until(lambda: all_pages_free(service))
        assert sequence.finish_reason is None


def test_a_stream_that_is_left_early_does_not_keep_its_event_loop_alive(target):
    async def leave_early(service):
        async with contextlib.aclosing(
            aiter(service.run([EngineRequest(PROMPTS[0], PARAMS)]))
        ) as stream:
            await anext(stream)
        return weakref.ref(asyncio.get_running_loop())

    with serving(target) as service:
        loops = [asyncio.run(leave_early(service)) for _ in range(50)]
        wait_until(lambda: service.loop.engine.scheduler.idle)
    gc.collect()
    assert not any(loop() for loop in loops)


@pytest.mark.parametrize(
    "answer",
    [
        lambda queries: 1 / 0,
        lambda queries: None,
        lambda queries: [],
        lambda queries: [Proposal([-1], [(1.0,)]) for _ in queries],
        lambda queries: [Proposal([300], [(1.0,)]) for _ in queries],
        lambda queries: [Proposal([1.5], [(1.0,)]) for _ in queries],
        lambda queries: [Proposal([4], []) for _ in queries],
    ],
)
def test_a_broken_drafter_is_counted_and_changes_nothing(target, plain, answer):
    broken = FakeDrafter(None, "broken")
    broken.propose = answer
    with serving(target, [broken]) as service:
        replies = service.complete(PROMPTS, PARAMS)
        assert service.loop.engine.stats().speculation.drafter_failures["broken"] > 0
    assert list(map(essence, replies)) == plain
    assert replies[0].stats.speculation.stood_down["drafter_failed"] > 0
    assert replies[0].stats.speculation.drafter_failures["broken"] > 0


def test_a_request_whose_sampling_cannot_be_planned_fails_alone(target, plain, monkeypatch):
    monkeypatch.setattr(Sampler, "_logit_bias", property(lambda _: 1 / 0))
    with serving(target, speculation="off") as service:
        with pytest.raises(EngineError, match="division by zero"):
            service.complete([PROMPTS[1]], SamplingParams(logit_bias={5: 1}))
        assert essence(service.complete([PROMPTS[0]], PARAMS)[0]) == plain[0]


def test_a_drafter_with_too_few_signals_is_suspended(target, plain):
    drafter = FakeDrafter(lambda query: [5])
    drafter.prior = (5.0, 1.0)
    with serving(target, [drafter], speculation="fixed") as service:
        [reply] = service.complete([PROMPTS[0]], PARAMS)
    assert essence(reply) == plain[0]
    assert reply.stats.speculation.drafter_failures["fake"] > 0


def test_one_failing_request_leaves_the_others(target, plain, monkeypatch):
    with serving(target, speculation="off") as service:
        forward = service.model.worker.forward

        def poisoned(segments):
            output = forward(segments)
            for segment, own in zip(segments.values(), output.segments, strict=True):
                if segment.tokens == PROMPTS[1]:
                    own.logits.rows[:] = np.nan  # The host samples a row only when it is read.
            return output

        monkeypatch.setattr(service.model.worker, "forward", poisoned)
        healthy = service.generate(PROMPTS[:1], PARAMS)
        first = next(healthy)
        with pytest.raises(EngineError, match="not finite"):
            service.complete([PROMPTS[1]], PARAMS)
        assert text_of([first, *healthy]) == plain[0][0]


def test_a_dead_engine_fails_requests_instead_of_hanging(target, monkeypatch):
    with serving(target) as service:
        monkeypatch.setattr(service.model.worker, "forward", lambda segments: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="the engine failed: division by zero"):
                service.complete(PROMPTS, PARAMS)
        assert not service.loop.alive
