"""Runs the work that grows with a request, such as parsing and tokenizing, off the event loop."""

import asyncio
import itertools
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import PriorityQueue
from typing import Any, TypeVar, TypeVarTuple

# The most bytes for each thread but the last: a chat's message, and an agent's whole context.
_SIZE_LIMITS = (32 << 10, 512 << 10)
# Smaller work may overtake a job for this long, times the root of its bytes: 18 s for 32 KiB.
_PATIENCE_SECONDS = 0.1
_REST_SECONDS = 0.05

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class SizedExecutor:
    """Has one thread for each range of sizes, so that work waits only for work of its own size.

    Large requests, however many, then take one core and the memory of one.
    """

    def __init__(self) -> None:
        self._threads = [_PriorityThread() for _ in range(len(_SIZE_LIMITS) + 1)]

    async def run(self, size: int, work: Callable[[*Args], Result], *arguments: *Args) -> Result:
        """Run work on about `size` bytes. If this is cancelled in time, the work never starts."""
        thread = self._threads[bisect_left(_SIZE_LIMITS, size)]
        return await asyncio.wrap_future(thread.submit(size, partial(work, *arguments)))


class _PriorityThread:
    """Runs work by earliest deadline, so that small work passes large work, but not for ever."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "outrider-thread")
        self._waiting = PriorityQueue[tuple[float, int, Future[Any]]]()
        # Apart from the queue, so that cancelled work lets go of its request at once.
        self._work: dict[Future[Any], Callable[[], Any]] = {}
        self._arrivals = itertools.count()

    def submit(self, size: int, work: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        self._work[future] = work
        future.add_done_callback(self._work.pop)
        deadline = time.monotonic() + _PATIENCE_SECONDS * size**0.5
        self._waiting.put((deadline, next(self._arrivals), future))
        self._thread.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        *_, future = self._waiting.get()
        if future.set_running_or_notify_cancel():
            started = time.monotonic()
            try:
                future.set_result(self._work[future]())
            except BaseException as error:
                future.set_exception(error)
            # A parser holds the GIL throughout. Without a rest, other threads would get it only
            # once between two bodies, and they need it many times to answer anything.
            if (seconds := time.monotonic() - started) > _REST_SECONDS:
                time.sleep(min(seconds / 5, _REST_SECONDS))
