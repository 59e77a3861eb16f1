"""Where replies come from: the engine in this process, or those of a cluster."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from starlette.exceptions import HTTPException

from outrider.api.errors import OutriderError
from outrider.engine.request import EngineOutput, EngineRequest
from outrider.frontend.frontend import Frontend
from outrider.frontend.requests import GenerateRequest
from outrider.server import inspection
from outrider.server.dialects.base import Json
from outrider.server.generation import Generation
from outrider.server.metrics import Metrics
from outrider.server.page.snapshot import snapshot
from outrider.service.service import Service


class Engines(ABC):
    """For one event loop. `places` is how many replies can run at once."""

    frontend: Frontend
    places: int

    @abstractmethod
    def require_alive(self) -> None: ...

    @abstractmethod
    async def generation(self, call: GenerateRequest) -> Generation:
        """Refuses what can be refused. The work starts with the first read."""

    @abstractmethod
    async def metrics(self) -> bytes: ...

    @abstractmethod
    async def slots(self) -> list[Json]: ...

    @abstractmethod
    async def snapshots(self) -> dict[int, Json]:
        """What the page shows of each engine, by its number."""


class LocalEngine(Engines):
    def __init__(self, service: Service) -> None:
        self.frontend = self._service = service
        self.places = service.model.config.max_running_requests
        self.own_metrics = Metrics(service)

    def require_alive(self) -> None:
        if not self._service.loop.alive:
            raise HTTPException(503, "the model has stopped, and the server's log says why")

    async def generation(self, call: GenerateRequest) -> Generation:
        prepared = await self._service.prepare(call)
        return Generation(self._service, call, prepared, self.run(prepared.jobs))

    async def metrics(self) -> bytes:
        return self.own_metrics.render()

    async def slots(self) -> list[Json]:
        return inspection.slots(self._service)

    async def snapshots(self) -> dict[int, Json]:
        return {0: snapshot(self._service, self.own_metrics.tally)}

    async def run(self, jobs: Sequence[EngineRequest]) -> AsyncGenerator[list[EngineOutput], None]:
        """`Service.run`, with the end of every reply counted."""
        unfinished, reason = sum(job.options.choices for job in jobs), "abort"
        try:
            async with contextlib.aclosing(self._service.run(jobs)) as batches:
                async for updates in batches:
                    for update in updates:
                        if update.ending and update.chunk.finish_reason:
                            self.own_metrics.note_ending(update.ending, update.chunk.finish_reason)
                            unfinished -= 1
                    yield updates
        except OutriderError:
            reason = "error"
            raise
        finally:
            self.own_metrics.note_unfinished(unfinished, reason)
