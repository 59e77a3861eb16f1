"""`outrider serve`: listens for health checks, gets its models ready, and serves until stopped."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from dataclasses import replace
from functools import partial

from outrider.api.config import Config
from outrider.api.errors import ConfigError, printable
from outrider.backends.interface import Backend
from outrider.backends.selection import choose_platform, require_torch
from outrider.cli.settings.effective import EffectiveSettings
from outrider.cluster.launch import serve_replicas
from outrider.loading.loader import load
from outrider.loading.on_disk import models_on_disk
from outrider.loading.pooling import load_pooling, plan_pooling, task_of
from outrider.server.banner import banner, pool_banner, pooling_banner
from outrider.server.listener import HttpServer
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.host import Host, settle_garbage
from outrider.server.models.offer import Offer
from outrider.server.models.pool import ModelPool
from outrider.server.settings import ServerSettings
from outrider.service.pooling import PoolingService
from outrider.service.service import Service
from outrider.system.machine import available_memory


def run(arguments: argparse.Namespace) -> None:
    given: EffectiveSettings = arguments.settings
    given.check()
    replicas, settings = given.replicas(), given.server()
    is_lone = given.names_one_model
    may_unload = settings.keep_alive is not None and settings.keep_alive >= 0
    if may_unload and is_lone and (replicas or given.config().tensor_parallel_size > 1):
        raise ConfigError("--keep-alive cannot unload replicas or the ranks of tensor parallelism")
    if replicas:
        serve_replicas(given.config(), settings, replicas, given.get("ray-address"))
    elif is_lone and given.config().node_rank:
        _follow(given.config())
    else:
        # The models close first, so that replies which are cut off can still say so.
        with contextlib.closing(HttpServer(settings)) as server, contextlib.ExitStack() as models:
            if is_lone and not may_unload:
                text = _open_lone(server, given.config(), settings, models)
            else:
                text = _open_pool(server, given, models)
            try:
                print(text, file=sys.stderr, flush=True)
                server.wait()
            finally:
                server.drain()


def _open_lone(
    server: HttpServer, config: Config, settings: ServerSettings, cleanup: contextlib.ExitStack
) -> str:
    service: Service | PoolingService
    if task_of(config) == "generate":
        cleanup.callback((service := Service(load(config))).close)
        text = banner(service.summary(), service.model, server.url, settings)
        if config.tensor_parallel_size > 1:
            _end_with_the_ranks(service.model.backend)
    else:
        service = PoolingService(load_pooling(config, plan_pooling(config)))
        cleanup.callback(service.close)
        text = pooling_banner(service, server.url, settings)
    settle_garbage()
    server.state.open(service)
    return text


def _open_pool(server: HttpServer, given: EffectiveSettings, cleanup: contextlib.ExitStack) -> str:
    named, folder = [*map(Offer, given.configs())], given.get("models-dir")
    scan = partial(_on_disk, given, folder) if folder or not named else None
    platform = choose_platform(named[0].config if named else given.config_for("."))
    budget = given.get("memory-limit") or platform.device_memory() or available_memory()
    catalogue = Catalogue(named, scan)
    pool = ModelPool(catalogue, Host(budget, is_shared=not catalogue.is_lone), given.server())
    cleanup.callback(pool.close)
    slots = asyncio.run_coroutine_threadsafe(pool.start(), server.loop).result()
    settle_garbage()
    server.state.open(pool)
    lines = pool_banner(slots, budget, pool.keep_alive, server.url, given.server()).splitlines()
    return "\n".join(map(printable, lines))


def _on_disk(given: EffectiveSettings, folder: str | None) -> list[Offer]:
    return [
        Offer(
            replace(given.config_for(each.model), served_model_names=(each.name,)),
            each.size,
            each.modified,
            each.digest,
        )
        for each in models_on_disk(folder)
        if each.name.isprintable()
    ]


def _follow(config: Config) -> None:
    require_torch()
    from outrider.backends.torch.parallel.follower import follow

    follow(config)


def _end_with_the_ranks(backend: Backend) -> None:
    """Stop the server when a rank fails, even while it is idle, so that all can be restarted."""
    from outrider.backends.torch.parallel.follower import exit_soon
    from outrider.backends.torch.parallel.leader import ParallelBackend

    assert isinstance(backend, ParallelBackend)
    links = backend.group.links
    signal.signal(signal.SIGUSR1, lambda *_: links.check())  # It raises, in the main thread.
    links.on_failure(exit_soon)
    links.on_failure(lambda _: os.kill(os.getpid(), signal.SIGUSR1))
