"""The pool's rules, on models that take no time or memory."""

import asyncio
import random
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.api.config import Config
from outrider.api.errors import EngineClosedError, EngineError, ModelError
from outrider.server.models import pool as pool_module
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.eviction import Limits, plan_moves
from outrider.server.models.host import Planned
from outrider.server.models.offer import Description, Offer
from outrider.server.models.pool import ModelPool
from outrider.server.settings import ServerSettings

pytestmark = pytest.mark.timeout(60)


class FakeHost:
    """Counts memory as the system would. A model called `broken` fails as it loads."""

    def __init__(self, budget, sizes):
        self.budget, self.sizes, self.resident, self.peak, self.loads = budget, sizes, set(), 0, []

    def plan(self, config, known):
        description = Description(task="embed", context=1, memory=self.sizes[config.model])
        return Planned(description, lambda: self._load(config.model))

    def close(self):
        pass

    def _load(self, name):
        self.loads.append(name)
        if name == "broken":
            raise ModelError("its file is cut short")
        assert name not in self.resident
        self.resident.add(name)
        self.peak = max(self.peak, sum(self.sizes[each] for each in [*self.resident]))
        time.sleep(0.001)
        return FakeService(name, self)


class FakeService:
    def __init__(self, name, host):
        self.name, self.host, self.alive = name, host, True

    def summary(self):
        return []

    def close(self):
        self.alive = False
        time.sleep(0.001)
        self.host.resident.remove(self.name)


@pytest.fixture(autouse=True)
def without_collections(monkeypatch):
    for name in ("settle_garbage", "wait_until_freed", "metrics_of"):
        monkeypatch.setattr(pool_module, name, lambda *_: [])


def pool_of(budget, settings=(), **sizes):
    host, offers = FakeHost(budget, sizes), [Offer(Config(model=name)) for name in sizes]
    return ModelPool(Catalogue(offers), host, ServerSettings(**dict(settings))), host


async def use(pool, name, until=None, keep_alive=None):
    async with pool.lease((await pool.choose(name)).slot, keep_alive) as service:
        await (until.wait() if until else asyncio.sleep(0))
        assert (service.name, service.alive) == (name, True)


async def reached(condition):
    while not condition():
        await asyncio.sleep(0.001)


def in_a_loop(test):
    def run():
        asyncio.run(test())

    return run


@in_a_loop
async def test_the_least_recently_used_leaves_and_only_as_many_as_must():
    pool, host = pool_of(10, small=1, a=4, b=4, c=4)
    for name in ("small", "a", "b", "a", "c"):
        await use(pool, name)
    assert host.resident == {"small", "a", "c"}
    assert host.loads == ["small", "a", "b", "c"]


@in_a_loop
async def test_a_busy_model_finishes_and_takes_no_more_while_another_waits():
    pool, host = pool_of(10, a=6, b=6, small=1)
    first = asyncio.create_task(use(pool, "a", done := asyncio.Event()))
    await reached(lambda: pool.loaded())
    second = asyncio.create_task(use(pool, "b"))
    await reached(lambda: "b" in pool._slots and pool._slots["b"].phase == "planned")
    third = asyncio.create_task(use(pool, "a"))
    await use(pool, "small")  # It fits beside either, so it waits for neither.
    assert not any(task.done() for task in (first, second, third))
    done.set()
    await asyncio.gather(first, second, third)
    assert host.loads == ["a", "small", "b", "a"]


@in_a_loop
async def test_a_request_that_gives_up_evicts_nothing():
    pool, host = pool_of(10, a=6, b=6)
    first = asyncio.create_task(use(pool, "a", done := asyncio.Event()))
    await reached(lambda: pool.loaded())
    second = asyncio.create_task(use(pool, "b"))
    await reached(lambda: "b" in pool._slots and pool._slots["b"].phase == "planned")
    second.cancel()
    await use(pool, "a")
    done.set()
    await first
    assert host.loads == ["a"]


@in_a_loop
async def test_an_idle_model_leaves_after_its_keep_alive():
    pool, host = pool_of(10, {"keep_alive": 0.01}, brief=1, kept=1, busy=1)
    busy = asyncio.create_task(use(pool, "busy", done := asyncio.Event(), keep_alive=0))
    await use(pool, "kept", keep_alive=-1)
    await use(pool, "kept")
    await use(pool, "brief")
    await reached(lambda: host.resident == {"kept", "busy"})
    done.set()
    await busy
    await reached(lambda: host.resident == {"kept"})


@in_a_loop
async def test_a_broken_model_fails_alone_and_is_not_tried_again_at_once():
    pool, host = pool_of(10, a=6, broken=6)
    for _ in range(3):
        with pytest.raises(EngineError, match="'broken' cannot be loaded: its file is cut short"):
            await use(pool, "broken")
        await use(pool, "a")
    assert host.loads == ["broken", "a"]


@in_a_loop
async def test_a_model_whose_engine_has_failed_is_loaded_again():
    pool, host = pool_of(10, a=1, b=1)
    await use(pool, "a")
    pool.loaded()[0].served.alive = False
    await use(pool, "a")
    assert host.loads == ["a", "a"]


@in_a_loop
async def test_closing_answers_those_who_wait():
    pool, host = pool_of(10, a=1, b=1)
    await pool.start()
    loaded, load = threading.Event(), host._load
    host._load = lambda name: loaded.wait() and load(name)
    waiting = asyncio.create_task(use(pool, "a"))
    await reached(lambda: pool._in("loading"))
    await asyncio.to_thread(pool.close)
    with pytest.raises(EngineClosedError, match="shutting down"):
        await waiting
    loaded.set()
    await reached(lambda: host.loads and not pool._tasks)
    assert not host.resident


@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_is_served_within_the_limits(seed):
    dice = random.Random(seed)
    sizes = {f"m{number}": dice.randint(1, 10) for number in range(5)}
    pool, host = pool_of(10, {"max_loaded_models": dice.choice([None, 1, 2])}, **sizes)

    async def client():
        for _ in range(15):
            name, keep_alive = dice.choice([*sizes]), dice.choice([None, None, 0, 0.002])
            task = asyncio.create_task(use(pool, name, keep_alive=keep_alive))
            if dice.random() < 0.3:
                await asyncio.sleep(dice.choice([0, 0.001, 0.004]))
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None
            assert len(host.resident) <= (pool._limits.models or 5)

    async def run():
        await asyncio.gather(*(client() for _ in range(8)))
        assert not any(slot.users or slot.waiting for slot in pool._slots.values())
        for slot in pool._slots.values():
            await reached(lambda slot=slot: slot.phase in ("loaded", "absent"))
            pool.expire(slot)
        await reached(lambda: not host.resident)

    asyncio.run(run())
    assert 0 < host.peak <= 10


MODELS = st.lists(st.integers(1, 10), max_size=4).map(
    lambda sizes: [SimpleNamespace(memory=size, id=object()) for size in sizes]
)


@given(MODELS, MODELS, st.sampled_from([None, 1, 3]))
def test_the_longest_waiting_always_gets_its_room(waiting, loaded, most):
    limits = Limits(10, most)
    while not limits.allow(*loaded):
        loaded.pop()
    starting, leaving = plan_moves(limits, waiting, loaded, [], [])
    assert limits.allow(*loaded, *starting)
    staying = [each for each in loaded if each not in leaving]
    assert limits.allow(
        *staying, *starting, *[each for each in waiting[:1] if each not in starting]
    )
    assert waiting or not leaving
