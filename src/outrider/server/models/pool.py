"""Loads models on first use, and unloads them when they are idle or their memory is needed."""

import asyncio
import contextlib
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from prometheus_client import Metric, ProcessCollector

from outrider.api.config import Config
from outrider.api.errors import (
    EngineClosedError,
    EngineError,
    ModelError,
    OutriderError,
    RequestError,
    first_line,
    printable,
)
from outrider.frontend.executor import SizedExecutor
from outrider.models.pooling.task import ModelTask
from outrider.server.engines import LocalEngine
from outrider.server.metrics import render
from outrider.server.models.base import Choice, Models, require_task
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.eviction import Limits, plan_moves
from outrider.server.models.host import AnyService, Host, Planned, settle_garbage, wait_until_freed
from outrider.server.models.metrics import metrics_of, pool_metrics, summed
from outrider.server.models.offer import Description, Offer
from outrider.server.models.slot import ModelSlot, Served
from outrider.server.settings import ServerSettings
from outrider.service.service import Service

logger = logging.getLogger(__name__)

DEFAULT_KEEP_ALIVE = 1800.0
# A client that retries a broken model must not make the others leave again and again.
RETRY_SECONDS = 10.0
# A list of models waits this long for their headers to be read, and is then sent as it is.
_LISTING_SECONDS = 3.0

Result = TypeVar("Result")


class ModelPool(Models):
    """Moves each model through the phases of a `ModelSlot`. Only the event loop may call it.

    Every change ends in `_rebalance`, which works out the next moves afresh. So a request that
    gives up leaves nothing behind, not even a model that was going to leave for it.
    """

    def __init__(self, catalogue: Catalogue, host: Host, settings: ServerSettings) -> None:
        self.executor = SizedExecutor()
        self.max_running = sum(o.config.max_running_requests for o in catalogue.named)
        self.max_running = self.max_running or Config.max_running_requests
        self._catalogue, self._host = catalogue, host
        self._limits = Limits(host.budget, settings.max_loaded_models)
        given = DEFAULT_KEEP_ALIVE if settings.keep_alive is None else settings.keep_alive
        self.keep_alive = math.inf if given < 0 else given
        self._slots: dict[str, ModelSlot] = {}
        self._plans: dict[ModelSlot, Planned] = {}
        self._services: dict[ModelSlot, AnyService] = {}
        self._readers: dict[ModelSlot, asyncio.Task[None]] = {}
        self._lister: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._past_counts: list[Metric] = []
        self._process = ProcessCollector(registry=None)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    async def start(self) -> Sequence[ModelSlot]:
        """Check and download the named models, and fail if none can run. Return all on offer."""
        self._loop = asyncio.get_running_loop()
        named = [*map(self._slot_of, self._catalogue.named)]
        for slot in named:
            await self._plan(slot, is_wanted=False)
        if named and not any(slot.description for slot in named):
            raise ModelError("none of the models can be loaded")
        if self._catalogue.is_lone:
            async with self.lease(named[0]):
                pass
        return await self.listed()

    async def listed(self) -> Sequence[ModelSlot]:
        slots = await self._refresh()
        if not self._lister or self._lister.done():
            self._lister = asyncio.create_task(self._read_all(slots))
        await asyncio.wait([self._lister], timeout=_LISTING_SECONDS)
        return slots

    def loaded(self) -> Sequence[ModelSlot]:
        return self._in("loaded")

    async def choose(self, name: str | None, task: ModelTask | None = None) -> Choice:
        if not name:
            return Choice(await self._default(task))
        if not any(name in slot.offer.names for slot in self.loaded()):
            await self._refresh()
        offer, name = self._catalogue.find(name)
        slot = self._slot_of(offer)
        if task:
            require_task(offer.name, await self.describe(slot), task)
        return Choice(slot, offer.adapter_called(name))

    async def describe(self, slot: ModelSlot) -> Description:
        if not slot.description:
            _raise_recent_failure(slot)
            await asyncio.shield(self._reading(slot, is_wanted=True))
        if not slot.description:
            raise EngineError(slot.failure[0] if slot.failure else "the model's files have changed")
        return slot.description

    @contextlib.asynccontextmanager
    async def lease(
        self, slot: ModelSlot, keep_alive: float | None = None
    ) -> AsyncIterator[Served]:
        _raise_recent_failure(slot)
        admitted = asyncio.get_running_loop().create_future()
        slot.waiting[admitted] = time.monotonic()
        try:
            self._rebalance()
            await admitted
            if keep_alive is not None:
                slot.keep_alive = math.inf if keep_alive < 0 else keep_alive
            assert slot.served
            yield slot.served
        finally:
            slot.waiting.pop(admitted, None)
            if admitted.done() and not admitted.cancelled() and not admitted.exception():
                slot.users, slot.used_at = slot.users - 1, time.monotonic()
            self._rebalance()

    def expire(self, slot: ModelSlot) -> None:
        if slot.served:
            slot.keep_alive = 0
            self._rebalance()

    def check_health(self) -> None:
        """Pass, since a model whose engine has failed is unloaded, and then loaded again."""

    async def metrics(self) -> bytes:
        slots = [*self._slots.values()]
        families = [*pool_metrics(slots, self._limits.memory), *self._past_counts]
        families += (each for s in slots if s.served for each in metrics_of(s.offer.name, s.served))
        return await asyncio.to_thread(
            lambda: render([*summed(families), *self._process.collect()])
        )

    def close(self) -> None:
        """End all replies. Any thread may call this."""
        self._closed = True
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._rebalance)
        for service in [*self._services.values()]:
            service.close()
        self._host.close()

    async def _refresh(self) -> list[ModelSlot]:
        slots = [*map(self._slot_of, await self._catalogue.refresh())]
        for gone in set(self.loaded()).difference(slots):
            self.expire(gone)
        return slots

    def _slot_of(self, offer: Offer) -> ModelSlot:
        slot = self._slots.setdefault(offer.name, ModelSlot(offer))
        if slot.offer != offer:
            slot.is_stale |= slot.offer.config != offer.config
            slot.offer, slot.failure = offer, None
        slot.is_stale |= bool(slot.description and slot.description.files.were_replaced)
        if slot.is_stale and slot.phase == "absent":
            slot.description, slot.is_stale = None, False
        return slot

    async def _default(self, task: ModelTask | None) -> ModelSlot:
        """Choose for a request that names no model: the first that suits it, or the only one."""
        slots, suitable = await self.listed(), []
        for slot in slots:
            if slot.description and task in (None, slot.description.task):
                suitable.append(slot)
        is_sure = all(slot.description or slot.failure for slot in slots)
        if suitable and (self._catalogue.named or (is_sure and len(suitable) == 1)):
            return suitable[0]
        names = ", ".join(slot.offer.name for slot in suitable or slots) or "none"
        raise RequestError(f"the request must name a model; this server has {names}", "model")

    def _reading(self, slot: ModelSlot, is_wanted: bool) -> asyncio.Task[None]:
        """Return the one task that reads a model's description, however many wait for it."""

        async def read() -> None:
            await self._plan(slot, is_wanted)
            del self._readers[slot]

        if slot not in self._readers:
            self._readers[slot] = asyncio.create_task(read())
        return self._readers[slot]

    async def _read_all(self, slots: Sequence[ModelSlot]) -> None:
        """Describe models one at a time, which leaves the cores to the replies."""
        named = self._catalogue.named
        for slot in slots:
            is_due = not slot.failure or (slot.offer in named and not _failed_lately(slot))
            if is_due and not (slot.description or self._closed):
                await self._reading(slot, is_wanted=False)

    def _rebalance(self) -> None:
        if self._closed:
            for slot in self._slots.values():
                slot.refuse(EngineClosedError("the server is shutting down"))
            return
        for slot in self._slots.values():
            if slot.phase == "absent" and slot.waiting:
                slot.phase = "planning"
                self._start(self._prepare(slot))
            elif slot.phase == "planned" and not slot.waiting:
                slot.phase = "absent"
                del self._plans[slot]
        loaded = sorted(self._in("loaded"), key=lambda s: (bool(s.users), s.used_at))
        waiting = sorted(self._in("planned"), key=lambda s: min(s.waiting.values()))
        moves = plan_moves(
            self._limits, waiting, loaded, self._in("loading"), self._in("unloading")
        )
        for slot in moves.starting:
            slot.phase = "loading"
            self._start(self._load(slot))
        for slot in loaded:
            # A model that is leaving takes no new requests, or a busy one would never be idle.
            is_leaving = (
                slot in moves.leaving or slot.is_stale or not _is_alive(self._services[slot])
            )
            if not is_leaving:
                slot.admit()
            if not slot.users and (is_leaving or slot.seconds_left <= 0):
                slot.phase = "unloading"
                self._start(self._unload(slot))
        if self._timer:
            self._timer.cancel()
        idle = (slot.seconds_left for slot in self._in("loaded") if not slot.users)
        if (soonest := min(idle, default=math.inf)) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(soonest, self._rebalance)

    def _in(self, phase: str) -> list[ModelSlot]:
        return [slot for slot in self._slots.values() if slot.phase == phase]

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(lambda _: self._rebalance())

    async def _plan(self, slot: ModelSlot, is_wanted: bool = True) -> Planned | None:
        config, known = slot.offer.config, None if slot.is_stale else slot.description
        try:
            planned = await _on_a_thread(lambda: self._host.plan(config, known))
        except Exception as error:
            _fail(slot, error, is_wanted)
            return None
        if slot.phase in ("absent", "planning"):
            slot.description, slot.failure, slot.is_stale = planned.description, None, False
        return planned

    async def _prepare(self, slot: ModelSlot) -> None:
        if planned := await self._plan(slot):
            slot.phase, self._plans[slot] = "planned", planned
        else:
            slot.phase = "absent"

    async def _load(self, slot: ModelSlot) -> None:
        started = time.monotonic()
        try:
            service = self._services[slot] = await _on_a_thread(self._plans.pop(slot).load)
        except Exception as error:
            slot.phase = "absent"
            _fail(slot, error)
            return
        if self._closed:
            service.close()
            return
        if isinstance(service, Service):
            kept = slot.adapters
            if kept and [a.path for a in kept.all] == [a.path for a in service.adapters.all]:
                service.adapters = kept
            slot.adapters = service.adapters
        service.executor = self.executor
        slot.served = LocalEngine(service) if isinstance(service, Service) else service
        settle_garbage()
        slot.phase, slot.loads, slot.keep_alive = "loaded", slot.loads + 1, self.keep_alive
        slot.used_at = time.monotonic()
        slot.admit()  # Those who waited are served, whoever else wants the memory.
        lines = [f"Loaded {slot.offer.name} in {slot.used_at - started:.1f} s", *service.summary()]
        print("\n  ".join(map(printable, lines)), file=sys.stderr, flush=True)

    async def _unload(self, slot: ModelSlot) -> None:
        assert slot.served
        counts = [m for m in metrics_of(slot.offer.name, slot.served) if m.type != "gauge"]
        self._past_counts, slot.served = summed([*self._past_counts, *counts]), None
        service = weakref.ref(self._services[slot])
        try:
            await _on_a_thread(lambda: self._services.pop(slot).close())
            await _on_a_thread(lambda: wait_until_freed(service))
        finally:
            slot.phase = "absent"
        print(printable(f"Unloaded {slot.offer.name}"), file=sys.stderr, flush=True)


def _is_alive(service: AnyService) -> bool:
    return service.loop.alive if isinstance(service, Service) else service.alive


def _fail(slot: ModelSlot, error: Exception, is_wanted: bool = True) -> None:
    is_expected = isinstance(error, OutriderError | OSError | MemoryError)
    reason = first_line(error) if is_expected else "internal error; the server's log says why"
    message = f"the model {slot.offer.name!r} cannot be loaded: {reason}"
    if not (slot.failure and slot.failure[0] == message):
        logger.warning("%s", printable(message), exc_info=None if is_expected else error)
    slot.failure, slot.failures = (message, time.monotonic()), slot.failures + is_wanted
    slot.refuse(EngineError(message))


def _failed_lately(slot: ModelSlot) -> bool:
    return slot.failure is not None and time.monotonic() - slot.failure[1] < RETRY_SECONDS


def _raise_recent_failure(slot: ModelSlot) -> None:
    if slot.failure and _failed_lately(slot) and not slot.served:
        raise EngineError(slot.failure[0])


async def _on_a_thread(work: Callable[[], Result]) -> Result:
    """Run slow work on a thread that, unlike an executor's, does not hold up the server's exit."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="outrider-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
