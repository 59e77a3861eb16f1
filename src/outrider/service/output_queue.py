"""Carries updates from the engine's thread to an event loop."""

import asyncio
import contextlib
import weakref
from collections import deque

from outrider.engine.request import EngineOutput, Failure

Event = EngineOutput | Failure


class OutputQueue:
    """Made and read on one event loop, and filled from any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bell = _bells.setdefault(id(self._loop), _Bell())
        self._events: deque[Event] = deque()
        self._filled = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._bell.ring(self._loop, self._filled)

    async def take_all(self) -> list[Event]:
        while not self._events:
            await self._filled.wait()
            self._filled.clear()
        return [self._events.popleft() for _ in range(len(self._events))]


class _Bell:
    """Wakes a loop once for all the inboxes that a step has filled, since a wake is costly."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._ringing = False

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._ringing:
            self._ringing = True
            with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
                loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._ringing = False
        while self._due:
            self._due.popleft().set()


# By the id of its loop. A bell lives only as long as an inbox does, which keeps the loop alive.
_bells: weakref.WeakValueDictionary[int, _Bell] = weakref.WeakValueDictionary()
