"""The ingress's connection to one replica."""

import asyncio
import contextlib
import itertools
import pickle
import time
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from outrider.cluster.protocol import Remote, ReplicaInfo, ReplicaLostError
from outrider.cluster.routing import Destination
from outrider.frontend.frontend import Frontend
from outrider.sequence.request import EngineOutput, EngineRequest, Failure
from outrider.service.output_queue import OutputQueue
from outrider.structured_output.source import GrammarSource

SILENCE_SECONDS = 10.0
_ANSWER_SECONDS = 2.0


class ReplicaClient(Destination):
    """Runs requests on one replica. Those with one fingerprint and context share a `frontend`."""

    def __init__(self, remote: Remote, info: ReplicaInfo, frontend: Frontend) -> None:
        super().__init__(info.cache_tokens)
        self.summary, self.frontend = info.summary, frontend
        self._heard_at = time.monotonic()
        self._remote, self._session = remote, info.session
        self._request_ids, self._queues = itertools.count(), dict[int, OutputQueue]()
        self._calls: set[asyncio.Task[None]] = set()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._heard_at > SILENCE_SECONDS / 2

    async def listen(self, pause: float) -> NoReturn:
        """Put the replica's outputs in their queues, until it dies or falls silent."""
        with contextlib.suppress(TimeoutError):
            while True:
                feed = contextlib.aclosing(self._remote.stream("feed", self._session, pause))
                async with asyncio.timeout(SILENCE_SECONDS), feed as messages:
                    async for message in messages:
                        self._deliver(message)
        raise ReplicaLostError(f"it was silent for {SILENCE_SECONDS:g} s")

    async def run(
        self, requests: list[EngineRequest], grammar: GrammarSource | None
    ) -> AsyncGenerator[list[EngineOutput], None]:
        """Run the requests on the replica. Closing this early cancels them."""
        unfinished = replies = sum(request.options.choices for request in requests)
        queue = self._queues[request_id := next(self._request_ids)] = OutputQueue()
        call = asyncio.create_task(self._call(queue, request_id, requests, grammar))
        self._calls.add(call)
        call.add_done_callback(self._calls.remove)
        self.load += replies
        try:
            while unfinished:
                outputs = await queue.take()
                unfinished -= sum(output.ending is not None for output in outputs)
                yield outputs
        finally:
            self.load -= replies
            del self._queues[request_id]
            if unfinished:
                call.cancel()

    async def ask(self, method: str) -> Any:
        """Call a method of the replica, and return None if no answer comes soon."""
        with contextlib.suppress(ReplicaLostError, TimeoutError):
            return await asyncio.wait_for(self._remote.call(method), _ANSWER_SECONDS)

    def abandon(self, kind: type[Failure], reason: str) -> None:
        for queue in self._queues.values():
            queue.put(kind(reason))

    async def _call(self, queue: OutputQueue, *arguments: object) -> None:
        try:
            await self._remote.call("run", self._session, *arguments)
        except ReplicaLostError as error:
            queue.put(error)

    def _deliver(self, message: bytes) -> None:
        self._heard_at = time.monotonic()
        for request_id, outputs in pickle.loads(message):
            if queue := self._queues.get(request_id):
                for output in outputs:
                    queue.put(output)
