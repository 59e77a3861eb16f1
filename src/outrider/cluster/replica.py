"""One engine, which takes orders from an ingress and feeds it their updates."""

import asyncio
import contextlib
import pickle
import time
import uuid
from collections.abc import AsyncGenerator

from outrider.api.config import PAGE_TOKENS
from outrider.api.errors import EngineError, RequestError
from outrider.cluster.outbox import Outbox
from outrider.cluster.protocol import Greeting, Order, ReplicaLostError
from outrider.server.dialects.base import Json
from outrider.server.engines import LocalEngine
from outrider.service.service import Service

# An endless feed would keep Serve from stopping the replica, and hide the death of the ingress.
FEED_SECONDS = 3.0


class Replica:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, LocalEngine(service)
        self._outboxes: dict[str, Outbox] = {}
        # Now, since it later gains a copy of itself with a setting that pickling drops.
        self._tokenizer = pickle.dumps(service.model.tokenizer)

    def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        if not self._service.loop.alive:
            raise ReplicaLostError("the engine has stopped")

    async def greet(self) -> Greeting:
        self.check_health()
        session, model = uuid.uuid4().hex, self._service.model
        kept = {name: outbox for name, outbox in self._outboxes.items() if not outbox.abandoned}
        self._outboxes = kept | {session: Outbox()}
        return Greeting(
            session=session,
            fingerprint=model.fingerprint,
            context=self._service.context,
            vocab_size=model.worker.vocab_size,
            cache_tokens=model.worker.capacity.idle_pages * PAGE_TOKENS,
            defaults=model.defaults,
            rules=model.rules,
            drafters=self._service.drafters,
            summary=self._service.summary(),
            tokenizer=self._tokenizer,
        )

    async def feed(self, session: str, pause: float) -> AsyncGenerator[bytes, None]:
        end = time.monotonic() + FEED_SECONDS
        while (left := end - time.monotonic()) > 0:
            self.check_health()
            yield await self._outbox(session).take(left)
            await asyncio.sleep(pause)

    async def run(self, session: str, ticket: int, order: Order) -> None:
        """A request's own failure is fed like an update. Only the replica's is raised."""
        self._outbox(session)
        try:
            jobs = order.jobs
            if order.grammar:
                jobs = await self._service.constrain(jobs, order.grammar)
            async with contextlib.aclosing(self._engine.run(jobs)) as batches:
                async for updates in batches:
                    self._outbox(session).put(ticket, updates)
        except (EngineError, RequestError) as failure:
            self.check_health()
            self._outbox(session).put(ticket, [failure])

    async def metrics(self) -> bytes:
        return await self._engine.metrics()

    async def slots(self) -> list[Json]:
        return await self._engine.slots()

    async def snapshot(self) -> Json:
        return (await self._engine.snapshots())[0]

    def _outbox(self, session: str) -> Outbox:
        if (outbox := self._outboxes.get(session)) is None or outbox.abandoned:
            raise ReplicaLostError("it has been replaced, or has not heard from the ingress")
        return outbox
