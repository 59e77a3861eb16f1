import asyncio
import gc
import threading
import weakref
from contextlib import closing

import numpy as np
import pytest

from outrider.api.config import Config
from outrider.api.errors import EngineClosedError, EngineError
from outrider.backends.cpu.backend import CpuPlatform
from outrider.backends.pooling import PoolingInput
from outrider.engine.pooling_loop import PoolingLoop
from outrider.frontend.pooling import EmbedRequest
from outrider.loading.pooling import load_pooling, plan_pooling
from outrider.service.pooling import PoolingService
from outrider.system.turns import Turns
from tests.pooling.samples import TEXTS, vectors
from tests.support.encoders import serving


class ScriptedLane:
    """Takes a pass for each token, in which it calls `on_pass`. A text gives its first token."""

    def __init__(self, tokens, on_pass):
        self.tokens, self.on_pass, self.batches, self.passes = tokens, on_pass, [], 0

    def run(self, texts):
        self.batches.append([int(text.tokens[0]) for text in texts])
        for _ in range(sum(len(text.tokens) for text in texts)):
            self.passes += 1
            self.on_pass(self)
            yield
        return [text.tokens[:1] for text in texts]


def text(name, length=1):
    return PoolingInput(np.full(length, name), range(length))


def scripted(on_pass):
    lanes, turns = [ScriptedLane(4, on_pass), ScriptedLane(1000, on_pass)], Turns()
    return lanes, turns, closing(PoolingLoop(lanes, lambda state: state, turns))


def test_a_small_request_joins_the_next_batch_and_passes_a_long_text():
    arrivals, passes_when_done = [], []

    def arrive(lane):
        if lane is long and lane.passes == 1:
            arrivals.append(loop.submit([text(-1), text(-2)]))
            arrivals[0].add_done_callback(lambda _: passes_when_done.append(long.passes))

    (short, long), _, running = scripted(arrive)
    with running as loop:
        results = loop.submit([text(100, 1000), *map(text, range(100))]).result()
    assert np.ravel(results).tolist() == [100, *range(100)]
    assert np.ravel(arrivals[0].result()).tolist() == [-1, -2]
    assert short.batches[:2] == [[0, 1, 2, 3], [4, -1, 5, -2]]
    assert passes_when_done[0] < 12
    assert (loop.texts, loop.tokens) == (103, 1102)


def test_a_cancelled_request_stops_after_its_pass_and_spares_the_others():
    (short, long), turns, running = scripted(lambda lane: lane.passes == 2 and cancelled.cancel())
    with running as loop:
        with turns:
            cancelled = loop.submit([text(0, 1000), *map(text, range(100))])
            other = loop.submit([text(-1), text(-2, 5)])
        assert np.ravel(other.result()).tolist() == [-1, -2]
    assert short.passes <= 4
    assert long.passes <= 2 + 5


def test_a_failure_reaches_every_request():
    _, turns, running = scripted(lambda _: 1 / 0)
    with running as loop:
        with turns:
            futures = [loop.submit([text(0, length)]) for length in (1, 9, 9)]
        assert all(isinstance(future.exception(), EngineError) for future in futures)
        assert not loop.alive


def test_concurrent_requests_get_their_own_vectors(embedder):
    async def ask(service):
        requests = (EmbedRequest(texts=TEXTS[at:]) for at in range(len(TEXTS)))
        return await asyncio.gather(*(service.arun(each, tuple) for each in requests))

    with serving(embedder) as service:
        expected = vectors(service)
        for at, (_, values) in enumerate(asyncio.run(ask(service))):
            np.testing.assert_array_equal(values, expected[at:])


def test_closing_frees_the_model_and_leaves_a_shared_back_end_running(embedder):
    config = Config(model=str(embedder), threads=2)
    with closing(CpuPlatform(config).start()) as backend:
        threads = set(threading.enumerate())
        service = PoolingService(model := load_pooling(config, plan_pooling(config), backend))
        lane = weakref.ref(model.lanes[0])
        del model
        _, expected = asyncio.run(service.arun(EmbedRequest(texts=TEXTS), tuple))
        service.close()
        gc.collect()
        assert lane() is None
        for thread in set(threading.enumerate()) - threads:
            thread.join()
        with pytest.raises(EngineClosedError):
            vectors(service)
        assert all(thread.is_alive() for thread in threads if thread.name == "outrider-worker")
        with serving(embedder, backend) as again:
            np.testing.assert_array_equal(vectors(again), expected)
