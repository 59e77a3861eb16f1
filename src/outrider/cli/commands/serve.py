"""`outrider serve`: listens for health checks, loads the model, and serves until it is stopped."""

import argparse
import contextlib
import gc
import os
import signal
import sys

from outrider.api.config import Config
from outrider.backends.interface import Backend
from outrider.backends.selection import require_torch
from outrider.cli.settings.effective import EffectiveSettings
from outrider.cluster.launch import serve_replicas
from outrider.loading.loader import load
from outrider.server.banner import banner
from outrider.server.listener import HttpServer
from outrider.service.service import Service


def run(arguments: argparse.Namespace) -> None:
    given: EffectiveSettings = arguments.settings
    replicas, config, settings = given.replicas(), given.config(), given.server()
    if replicas:
        serve_replicas(config, settings, replicas, given.get("ray-address"))
        return
    if config.node_rank:
        _follow(config)
        return
    # The service closes first, so that replies which are cut off can still say so.
    with (
        contextlib.closing(HttpServer(settings)) as server,
        contextlib.closing(Service(load(config))) as service,
    ):
        # Collections stop every thread, and would take 0.1 s each to walk what start-up has made.
        gc.collect()
        gc.freeze()
        server.state.open(service)
        try:
            text = banner(service.summary(), service.model, server.url, settings)
            print(text, file=sys.stderr, flush=True)
            if config.tensor_parallel_size > 1:
                _end_with_the_ranks(service.model.backend)
            server.wait()
        finally:
            server.drain()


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
