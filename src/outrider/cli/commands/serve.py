"""`outrider serve`: listens for health checks, loads the model, and serves until it is stopped."""

import argparse
import contextlib
import gc
import sys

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
