"""One engine, which takes orders from the ingress."""

import asyncio
import contextlib
import pickle
import uuid
from collections.abc import AsyncGenerator, Sequence

from outrider.cluster.protocol import Greeting, Order, ReplicaLostError
from outrider.core.batch import PAGE_TOKENS
from outrider.core.errors import EngineError, RequestError
from outrider.server.dialects.base import Json
from outrider.server.engines import LocalEngine
from outrider.service.mail import Event
from outrider.service.service import Service

PULSE_SECONDS = 1.0


class Replica:
    def __init__(self, service: Service) -> None:
        model = service.model
        self._service, self._engine = service, LocalEngine(service)
        self._greeting = Greeting(
            life=uuid.uuid4().hex,
            fingerprint=model.fingerprint,
            context=service.context,
            vocab_size=model.runner.vocab_size,
            cache_tokens=model.runner.capacity.idle_pages * PAGE_TOKENS,
            defaults=model.defaults,
            summary=service.summary(),
            tokenizer=pickle.dumps(model.tokenizer),
        )

    def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        if not self._service.loop.alive:
            raise ReplicaLostError("the engine has stopped")

    async def greet(self, known_life: str | None) -> Greeting | None:
        """Whoever knows it already is kept waiting, and so hears of its death at once."""
        self.check_health()
        if known_life != self._greeting.life:
            return self._greeting
        await asyncio.sleep(PULSE_SECONDS)
        return None

    async def run(self, life: str, order: Order) -> AsyncGenerator[Sequence[Event], None]:
        """A request's own failure is sent like an update. Only the replica's is raised."""
        if life != self._greeting.life:
            raise ReplicaLostError("the order was for an earlier replica")
        try:
            jobs = order.jobs
            if order.grammar:
                jobs = await self._service.constrain(jobs, order.grammar)
            async with contextlib.aclosing(self._engine.run(jobs)) as batches:
                async for updates in batches:
                    yield updates
        except (EngineError, RequestError) as failure:
            self.check_health()
            yield [failure]

    async def metrics(self) -> bytes:
        return await self._engine.metrics()

    async def slots(self) -> list[Json]:
        return await self._engine.slots()
