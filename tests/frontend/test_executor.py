import asyncio
import threading
import weakref
from types import SimpleNamespace

import pytest

from outrider.frontend.executor import SizedExecutor


def behind_held_work(scenario):
    """Run `scenario(executor, release)` while the smallest lane is busy until `release()`."""

    async def main():
        executor, began, release = SizedExecutor(), threading.Event(), threading.Event()
        held = asyncio.create_task(executor.run(0, lambda: (began.set(), release.wait())))
        await asyncio.to_thread(began.wait)
        try:
            return await scenario(executor, release.set)
        finally:
            release.set()
            await held

    return asyncio.run(main())


def test_smaller_work_passes_larger_work_but_not_for_ever(monkeypatch):
    done, clock = [], SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: None)
    monkeypatch.setattr("outrider.frontend.executor.time", clock)

    async def scenario(executor, release):
        tasks = []
        for second, size in [(0, 30_000), (0, 30_001), (5, 100), (60, 101)]:
            clock.monotonic = lambda second=second: second
            tasks.append(asyncio.create_task(executor.run(size, done.append, size)))
            await asyncio.sleep(0)
        release()
        await asyncio.gather(*tasks)

    behind_held_work(scenario)
    assert done == [100, 30_000, 30_001, 101]


def test_cancelled_work_never_starts_and_holds_nothing():
    done = []

    async def scenario(executor, release):
        request = weakref.ref(body := {"a large body"})
        waiting = asyncio.create_task(executor.run(1, done.append, body))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        del body, waiting
        await asyncio.sleep(0)
        assert request() is None
        release()
        await executor.run(2, done.append, "later")

    behind_held_work(scenario)
    assert done == ["later"]


def test_an_error_reaches_the_caller_and_the_lane_goes_on():
    executor = SizedExecutor()
    with pytest.raises(ValueError, match="invalid literal"):
        asyncio.run(executor.run(1, int, "one"))
    assert asyncio.run(executor.run(1, int, "1")) == 1
