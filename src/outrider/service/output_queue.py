"""Carries outputs from the engine's thread to an event loop."""

import asyncio
import contextlib
import weakref
from collections import deque

from outrider.sequence.request import EngineOutput, Failure


class OutputQueue:
    """Any thread may put outputs in. The event loop that made the queue takes them out."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(id(self._loop), _Waker())
        self._items: deque[EngineOutput | Failure] = deque()
        self._filled = asyncio.Event()

    def put(self, item: EngineOutput | Failure) -> None:
        self._items.append(item)
        self._waker.wake(self._loop, self._filled)

    async def take(self) -> list[EngineOutput]:
        """Wait for outputs, and return all that have come. A failure is raised in its turn."""
        while not self._items:
            await self._filled.wait()
            self._filled.clear()
        if not isinstance(first := self._items[0], EngineOutput):
            raise first
        outputs = []
        while self._items and isinstance(item := self._items[0], EngineOutput):
            outputs.append(item)
            self._items.popleft()
        return outputs


class _Waker:
    """Wakes an event loop once for all the queues that a step has filled, since that is costly."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
                loop.call_soon_threadsafe(self._set_events)

    def _set_events(self) -> None:
        self._scheduled = False
        while self._due:
            self._due.popleft().set()


# Keyed by the id of the event loop. A waker lives only as long as a queue, which holds that loop.
_wakers: weakref.WeakValueDictionary[int, _Waker] = weakref.WeakValueDictionary()
