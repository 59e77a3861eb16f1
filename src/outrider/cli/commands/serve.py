"""`outrider serve`: listens for health checks, loads the model, and serves until it is stopped."""

import argparse
import contextlib
import gc
import sys

from outrider.api.config import Config
from outrider.cli.settings.effective import EffectiveSettings
from outrider.cluster.launch import serve_replicas
from outrider.loading.loader import load
from outrider.server.banner import banner
from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.service.service import Service


def run(arguments: argparse.Namespace) -> None:
    given: EffectiveSettings = arguments.settings
    if replicas := given.replicas():
        serve_replicas(given.config(), given.server(), replicas, given.get("ray-address"))
    else:
        _serve_here(given.config(), given.server())


def _serve_here(config: Config, settings: ServerSettings) -> None:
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
            server.wait()
        finally:
            server.drain()
