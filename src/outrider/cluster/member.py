"""One session with a replica, as the ingress sees it."""

import asyncio
import contextlib
import itertools
import pickle
import time
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from outrider.cluster.protocol import Greeting, Order, Remote, ReplicaLostError
from outrider.cluster.routing import Destination
from outrider.engine.request import EngineOutput, Failure
from outrider.frontend.frontend import Frontend
from outrider.service.output_queue import OutputQueue

SILENCE_SECONDS = 10.0
_ANSWER_SECONDS = 2.0


class Member(Destination):
    """Members with the same fingerprint and context share one `frontend`."""

    def __init__(self, remote: Remote, greeting: Greeting, frontend: Frontend) -> None:
        super().__init__(greeting.cache_tokens)
        self.summary, self.frontend = greeting.summary, frontend
        self._heard_at = time.monotonic()
        self._remote, self._session = remote, greeting.session
        self._tickets, self._inboxes = itertools.count(), dict[int, OutputQueue]()
        self._calls: set[asyncio.Task[None]] = set()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._heard_at > SILENCE_SECONDS / 2

    async def listen(self, pause: float) -> NoReturn:
        """Hands out the replica's updates, until it dies or falls silent."""
        with contextlib.suppress(TimeoutError):
            while True:
                feed = contextlib.aclosing(self._remote.stream("feed", self._session, pause))
                async with asyncio.timeout(SILENCE_SECONDS), feed as messages:
                    async for message in messages:
                        self._deliver(message)
        raise ReplicaLostError(f"it was silent for {SILENCE_SECONDS:g} s")

    async def run(self, order: Order) -> AsyncGenerator[list[EngineOutput], None]:
        """Closing it early cancels the order."""
        unfinished = replies = sum(job.options.choices for job in order.jobs)
        inbox = self._inboxes[ticket := next(self._tickets)] = OutputQueue()
        self._calls.add(call := asyncio.create_task(self._call(ticket, order, inbox)))
        call.add_done_callback(self._calls.remove)
        self.load += replies
        try:
            while unfinished:
                events = await inbox.take_all()
                updates = [event for event in events if isinstance(event, EngineOutput)]
                unfinished -= sum(update.ending is not None for update in updates)
                yield updates
                if unfinished and len(updates) < len(events):
                    raise next(event for event in events if not isinstance(event, EngineOutput))
        finally:
            self.load -= replies
            del self._inboxes[ticket]
            if unfinished:
                call.cancel()

    async def ask(self, method: str) -> Any:
        """None if no answer comes soon."""
        with contextlib.suppress(ReplicaLostError, TimeoutError):
            return await asyncio.wait_for(self._remote.call(method), _ANSWER_SECONDS)

    def abandon(self, kind: type[Failure], reason: str) -> None:
        for inbox in self._inboxes.values():
            inbox.put(kind(reason))

    async def _call(self, ticket: int, order: Order, inbox: OutputQueue) -> None:
        try:
            await self._remote.call("run", self._session, ticket, order)
        except ReplicaLostError as error:
            inbox.put(error)

    def _deliver(self, message: bytes) -> None:
        self._heard_at = time.monotonic()
        for ticket, events in pickle.loads(message):
            if inbox := self._inboxes.get(ticket):
                for event in events:
                    inbox.put(event)
