"""What the routes need of a server's models, whether it has one or several."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from outrider.api.errors import RequestError
from outrider.frontend.executor import SizedExecutor
from outrider.models.pooling.task import ModelTask
from outrider.server.models.offer import Description
from outrider.server.models.slot import ModelSlot, Served

_VERBS = {"generate": "generate text", "embed": "embed text", "rerank": "rerank documents"}
_ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class Choice(NamedTuple):
    """Holds the model that a request means, and the adapter if it named one."""

    slot: ModelSlot
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.slot.offer.name


class Models(ABC):
    """Finds and lends models. `executor` does the work on requests that grows with their size."""

    executor: SizedExecutor
    max_running: int

    @abstractmethod
    async def listed(self) -> Sequence[ModelSlot]:
        """Return every model on offer. Those that can run mostly have a `description`."""

    @abstractmethod
    def loaded(self) -> Sequence[ModelSlot]: ...

    @abstractmethod
    async def choose(self, name: str | None, task: ModelTask | None = None) -> Choice:
        """Find the model of a request, without loading it. Refuse one that cannot do the `task`."""

    @abstractmethod
    async def describe(self, slot: ModelSlot) -> Description: ...

    @abstractmethod
    def lease(
        self, slot: ModelSlot, keep_alive: float | None = None
    ) -> AbstractAsyncContextManager[Served]:
        """Load the model if need be, and keep it loaded while the context lasts."""

    @abstractmethod
    def expire(self, slot: ModelSlot) -> None:
        """Unload the model once it is idle."""

    @abstractmethod
    def check_health(self) -> None: ...

    @abstractmethod
    async def metrics(self) -> bytes: ...


def require_task(name: str, description: Description, task: ModelTask | None) -> None:
    if task and description.task != task:
        message = f"the model {name!r} does not {_VERBS[task]}: it is for "
        advice = f"{_ROUTES[description.task]}. To {_VERBS[task]}, name a model that does"
        raise RequestError(message + advice, "model")
