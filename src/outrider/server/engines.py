"""Where replies come from: the engine in this process, or those of a cluster."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from outrider.api.errors import EngineClosedError, OutriderError
from outrider.frontend.frontend import Frontend
from outrider.frontend.requests import GenerateRequest
from outrider.sequence.request import EngineOutput, EngineRequest
from outrider.server.dialects import inspection
from outrider.server.dialects.base import Json
from outrider.server.dialects.generation import Generation
from outrider.server.metrics import Metrics
from outrider.server.page.snapshot import snapshot
from outrider.service.service import Service


class EngineClient(Protocol):
    """Gives the routes one engine or many, which can run `max_running` replies at once."""

    frontend: Frontend
    max_running: int

    def check_health(self) -> None:
        """Raise `EngineClosedError` if no engine can take a request."""

    async def generate(self, request: GenerateRequest) -> Generation:
        """Prepare the request, or refuse it. The work starts with the first read."""

    async def metrics(self) -> bytes: ...

    async def slots(self) -> list[Json]: ...

    async def snapshots(self) -> dict[int, Json]:
        """Return what the web UI shows of each engine, by its number."""


class LocalEngine(EngineClient):
    def __init__(self, service: Service) -> None:
        self.frontend = self.service = service
        self.max_running = service.model.config.max_running_requests
        self.counters = Metrics(service)

    def check_health(self) -> None:
        if not self.service.loop.alive:
            raise EngineClosedError("the engine has stopped; the server's log says why")

    async def generate(self, request: GenerateRequest) -> Generation:
        requests, shape = await self.service.aprepare(request)
        return Generation(self.service, request, requests, shape, self.run(requests))

    async def metrics(self) -> bytes:
        return self.counters.text()

    async def slots(self) -> list[Json]:
        return inspection.slots(self.service)

    async def snapshots(self) -> dict[int, Json]:
        return {0: snapshot(self.service, self.counters.decoding)}

    async def run(
        self, requests: Sequence[EngineRequest]
    ) -> AsyncGenerator[list[EngineOutput], None]:
        """Run the requests, and count how each reply ends."""
        unfinished, reason = sum(request.options.choices for request in requests), "abort"
        try:
            async with contextlib.aclosing(aiter(self.service.run(requests))) as batches:
                async for outputs in batches:
                    for output in outputs:
                        if output.ending and output.chunk.finish_reason:
                            self.counters.note_ending(output.ending, output.chunk.finish_reason)
                            unfinished -= 1
                    yield outputs
        except OutriderError:
            reason = "error"
            raise
        finally:
            self.counters.finished[reason] += unfinished
