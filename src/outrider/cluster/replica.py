"""One engine of a cluster, which takes requests from an ingress and feeds back their outputs."""

import asyncio
import contextlib
import pickle
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from prometheus_client import Metric

from outrider.api.config import PAGE_TOKENS
from outrider.api.errors import EngineError, RequestError
from outrider.cluster.protocol import ReplicaInfo, ReplicaLostError
from outrider.sequence.request import EngineOutput, EngineRequest, Failure
from outrider.server.dialects.base import Json
from outrider.server.engines import LocalEngine
from outrider.service.service import Service
from outrider.structured_output.source import GrammarSource

# An endless feed would keep Serve from stopping the replica, and hide the death of the ingress.
FEED_SECONDS = 3.0
ABANDONED_SECONDS = 30.0


class _PendingOutputs:
    """Batches the outputs for one ingress, since a message through Ray costs far more than one."""

    def __init__(self) -> None:
        self._items: list[tuple[int, Sequence[EngineOutput | Failure]]] = []
        self._filled = asyncio.Event()
        self._read_at = time.monotonic()

    @property
    def abandoned(self) -> bool:
        return time.monotonic() - self._read_at > ABANDONED_SECONDS

    def put(self, request_id: int, outputs: Sequence[EngineOutput | Failure]) -> None:
        self._items.append((request_id, outputs))
        self._filled.set()

    async def take(self, seconds: float) -> bytes:
        """Wait up to that long, and return the pickled pairs of a request id and its outputs."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._filled.wait(), seconds)
        self._filled.clear()
        items, self._items, self._read_at = self._items, [], time.monotonic()
        return pickle.dumps(items)


class Replica:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, LocalEngine(service)
        self._sessions: dict[str, _PendingOutputs] = {}
        # Pickled now, since the tokenizer later gains a copy with a setting that pickling drops.
        self._tokenizer = pickle.dumps(service.model.tokenizer)

    def check_health(self) -> None:
        """Raise if the engine has stopped, so that Ray Serve replaces the replica."""
        if not self._service.loop.alive:
            raise ReplicaLostError("the engine has stopped")

    async def connect(self) -> ReplicaInfo:
        self.check_health()
        session, model = uuid.uuid4().hex, self._service.model
        kept = {name: pending for name, pending in self._sessions.items() if not pending.abandoned}
        self._sessions = kept | {session: _PendingOutputs()}
        return ReplicaInfo(
            session=session,
            config=replace(model.config, drafters=()),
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
            yield await self._pending(session).take(left)
            await asyncio.sleep(pause)

    async def run(
        self,
        session: str,
        request_id: int,
        requests: list[EngineRequest],
        grammar: GrammarSource | None,
    ) -> None:
        """Run the requests. Their own failure is fed like an output; the replica's is raised."""
        self._pending(session)
        try:
            if grammar:
                requests = await self._service.constrain(requests, grammar)
            async with contextlib.aclosing(self._engine.run(requests)) as batches:
                async for outputs in batches:
                    self._pending(session).put(request_id, outputs)
        except (EngineError, RequestError) as failure:
            self.check_health()
            self._pending(session).put(request_id, [failure])

    async def metrics(self) -> list[Metric]:
        return self._engine.counters.collect()

    async def slots(self) -> list[Json]:
        return await self._engine.slots()

    async def snapshot(self) -> Json:
        return (await self._engine.snapshots())[0]

    def _pending(self, session: str) -> _PendingOutputs:
        if (pending := self._sessions.get(session)) is None or pending.abandoned:
            raise ReplicaLostError("it has been replaced, or has not heard from the ingress")
        return pending
