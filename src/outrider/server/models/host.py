"""Plans, loads and frees the models of one process, on shared hardware. All of it blocks."""

import ctypes
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.cpu.backend import CpuBackend, CpuPlatform
from outrider.backends.interface import Backend, Platform
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.defaults import read_generation_config
from outrider.loading.loader import load_planned
from outrider.loading.pooling import load_pooling, plan_pooling, task_of
from outrider.loading.share import plan_within
from outrider.server.models.offer import Description, Files
from outrider.service.pooling import PoolingService
from outrider.service.service import Service
from outrider.system.progress import format_bytes
from outrider.system.turns import Turns

AnyService = Service | PoolingService

# A request that has just ended may refer to its model for a moment longer.
_FREEING_SECONDS, _FREEING_POLL_SECONDS = 2.0, 0.02


class Planned(NamedTuple):
    description: Description
    load: Callable[[], AnyService]


class Host:
    """Gives all models one set of threads, on which they take turns, and `budget` bytes."""

    def __init__(self, budget: int, is_shared: bool = True) -> None:
        self.budget, self._is_shared = budget, is_shared
        self._turns, self._starting = Turns(), threading.Lock()
        self._backends: dict[object, Backend] = {}

    def plan(self, config: Config, known: Description | None = None) -> Planned:
        """Check the model, download what is missing, and work out its share of the memory."""
        if config.memory_limit and config.memory_limit > self.budget:
            own, shared = map(format_bytes, (config.memory_limit, self.budget))
            raise ConfigError(f"its memory-limit is {own}, but all models share {shared}")
        if (task := known.task if known else task_of(config)) != "generate":
            pooling = plan_pooling(replace(config, memory_limit=config.memory_limit or self.budget))
            pooling = pooling.downloaded()
            description = Description(
                task=task,
                context=pooling.context,
                files=Files.of(pooling.plan),
                memory=pooling.needed_bytes,
            )
            return Planned(
                description,
                lambda: PoolingService(
                    load_pooling(config, pooling, self._backend(config, pooling.platform))
                ),
            )
        plan, memory = plan_within(config, self.budget, self._is_shared)
        target = plan.target
        chat_format = chat_format_of(target.tokenizer, plan.config.chat_template)
        defaults, rules = read_generation_config(
            target.plan.checkpoint, target.tokenizer, target.vocab_size, plan.config
        )
        description = Description(
            task=task,
            context=plan.memory.context,
            files=Files.of(target.plan),
            memory=memory,
            on_gpu=target.is_on_gpu,
            chat_template=chat_format.template.source if chat_format else None,
            system_prompt=plan.config.system_prompt,
            defaults={**defaults, "stop": rules.stop},
        )
        return Planned(
            description,
            lambda: Service(
                load_planned(config, plan, backend=self._backend(config, target.platform))
            ),
        )

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()

    def _backend(self, config: Config, platform: Platform) -> Backend:
        """Return a back end on the shared threads, with the kernels for the model's KV cache."""
        is_cpu = isinstance(platform, CpuPlatform)
        key = None if is_cpu else ("torch", config.kv_cache_dtype)
        with self._starting:
            if key not in self._backends:
                self._backends[key] = platform.start()
                self._backends[key].turns = self._turns
            if isinstance(backend := self._backends[key], CpuBackend):
                return backend.with_kv_cache(int8=config.kv_cache_dtype == "int8")
            return backend


def settle_garbage() -> None:
    """Collect all garbage now, and exempt what lives on from later collections.

    Those stop every thread, and would take 0.1 s each to walk what loading has made.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def wait_until_freed(service: weakref.ref[AnyService]) -> None:
    """Return once a closed model's memory has gone back to the system."""
    deadline = time.monotonic() + _FREEING_SECONDS
    settle_garbage()
    while service() is not None and time.monotonic() < deadline:
        time.sleep(_FREEING_POLL_SECONDS)
        settle_garbage()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    # glibc keeps what tokenizers free, and a model that loads on another thread cannot reuse it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
