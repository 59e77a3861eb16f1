"""One model's state in a server, from its first request on. Only the event loop uses it."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Literal

from outrider.frontend.adapters import AdapterChoices
from outrider.server.engines import EngineClient
from outrider.server.models.offer import Description, Offer
from outrider.service.pooling import PoolingService

Served = EngineClient | PoolingService
# A model goes through these in order, and from the last to the first.
Phase = Literal["absent", "planning", "planned", "loading", "loaded", "unloading"]


@dataclass(eq=False)
class ModelSlot:
    """Holds a model, and the requests that use it or wait for it.

    Attributes:
        keep_alive: How many seconds it stays loaded once it is idle.
        adapters: The scales that were set while serving, which outlast an unloading.
        is_stale: Its files have changed since it was described, so it must be loaded anew.
        waiting: A future for each request, with its time of arrival. It is done once the request
            counts among the `users`.
        failure: Why it last failed to load, and when.
    """

    offer: Offer
    keep_alive: float = math.inf
    phase: Phase = "absent"
    description: Description | None = None
    served: Served | None = None
    adapters: AdapterChoices | None = None
    is_stale: bool = False
    users: int = 0
    waiting: dict[asyncio.Future[None], float] = field(default_factory=dict)
    used_at: float = 0.0
    failure: tuple[str, float] | None = None
    loads: int = 0
    failures: int = 0

    @property
    def memory(self) -> int:
        return self.description.memory if self.description else 0

    @property
    def seconds_left(self) -> float:
        """Return how long it will stay loaded if no other request comes."""
        return self.keep_alive if self.users else self.used_at + self.keep_alive - time.monotonic()

    def admit(self) -> None:
        for request in self.waiting:
            if not request.cancelled():
                self.users, self.used_at = self.users + 1, time.monotonic()
                request.set_result(None)
        self.waiting.clear()

    def refuse(self, error: Exception) -> None:
        for request in self.waiting:
            if not request.cancelled():
                request.set_exception(type(error)(*error.args))
        self.waiting.clear()
