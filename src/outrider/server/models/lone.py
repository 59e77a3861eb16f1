"""A server's only model, which stays loaded and answers to any name that is not another's."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from outrider.api.errors import EngineClosedError
from outrider.models.pooling.task import ModelTask
from outrider.server.engines import LocalEngine
from outrider.server.metrics import render
from outrider.server.models.base import Choice, Models, require_task
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.metrics import pooling_metrics
from outrider.server.models.offer import Description, Files, Offer
from outrider.server.models.slot import ModelSlot, Served
from outrider.service.pooling import PoolingService


class LoneModel(Models):
    def __init__(self, served: Served) -> None:
        self.served, self._description = served, _described(served)
        if isinstance(served, PoolingService):
            config, self.executor = served.config, served.executor
            self.max_running = config.max_running_requests
        else:
            config, self.executor = served.frontend.model.config, served.frontend.executor
            self.max_running = served.max_running
        self._slot = ModelSlot(
            Offer(config), phase="loaded", description=self._description, served=served
        )
        self._catalogue = Catalogue([self._slot.offer])

    async def listed(self) -> Sequence[ModelSlot]:
        return [self._slot]

    def loaded(self) -> Sequence[ModelSlot]:
        return [self._slot]

    async def choose(self, name: str | None, task: ModelTask | None = None) -> Choice:
        offer, name = self._catalogue.find(name or self._slot.offer.name)
        require_task(offer.name, self._description, task)
        return Choice(self._slot, offer.adapter_called(name))

    async def describe(self, slot: ModelSlot) -> Description:
        return self._description

    def lease(
        self, slot: ModelSlot, keep_alive: float | None = None
    ) -> AbstractAsyncContextManager[Served]:
        return nullcontext(self.served)

    def expire(self, slot: ModelSlot) -> None:
        pass

    def check_health(self) -> None:
        if not isinstance(self.served, PoolingService):
            self.served.check_health()
        elif not self.served.alive:
            raise EngineClosedError("the engine has stopped; the server's log says why")

    async def metrics(self) -> bytes:
        if isinstance(self.served, PoolingService):
            return render(pooling_metrics(self.served))
        return await self.served.metrics()


def _described(served: Served) -> Description:
    if isinstance(served, PoolingService):
        files = Files.of(served.plan)
        return Description(task=served.task, context=served.context, files=files, memory=files.size)
    model, files, on_gpu = served.frontend.model, Files(), False
    if isinstance(served, LocalEngine):
        files = Files.of(served.service.model.plan)
        on_gpu = served.service.model.backend.summary.startswith("Device    cuda")
    return Description(
        task="generate",
        context=served.frontend.context,
        files=files,
        memory=files.size,
        on_gpu=on_gpu,
        chat_template=model.chat_format.template.source if model.chat_format else None,
        system_prompt=model.config.system_prompt,
        defaults={**model.defaults, "stop": model.rules.stop},
    )
