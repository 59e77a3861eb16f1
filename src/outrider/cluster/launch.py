"""`outrider serve --replicas`: this process is the ingress, and Ray Serve keeps the replicas."""

import asyncio
import contextlib
import os
import socket
import sys
from concurrent.futures import wait
from dataclasses import replace

from outrider.api.config import Config
from outrider.api.errors import ConfigError, first_line
from outrider.cluster import loopback
from outrider.cluster.fleet import Fleet
from outrider.frontend.chat.template import read_template
from outrider.server.banner import banner
from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings


def serve_replicas(
    config: Config, settings: ServerSettings, replicas: int, ray_address: str | None
) -> None:
    """Serve until a signal's handler raises. Without an address, start a local Ray cluster."""
    if ray_address is None:
        os.environ.update(loopback.SETTINGS)
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, of itself
    try:
        import ray.serve  # noqa: F401
    except ImportError as error:
        advice = "replicas need Ray Serve: pip install 'outrider[ray]'"
        raise ConfigError(f"{advice} ({first_line(error)})") from None
    from outrider.cluster.hosting import ReplicaApps, connected

    if config.chat_template:  # other nodes may not have the file
        config = replace(config, chat_template=read_template(config.chat_template))
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(contextlib.closing(HttpServer(settings)))
        config = cleanup.enter_context(connected(config, replicas, ray_address))
        name = f"outrider-{socket.gethostname()}-{server.url.rpartition(':')[2]}"
        apps = ReplicaApps(name, config, settings, replicas)
        if ray_address:  # our own cluster ends with us
            cleanup.callback(apps.close)
        fleet = Fleet(config, apps.remotes)
        watching = asyncio.run_coroutine_threadsafe(fleet.watch(server.state.open), server.loop)
        cleanup.callback(server.close)  # while Ray is there, so that cut replies can say why
        cleanup.callback(watching.cancel)
        cleanup.callback(server.drain)
        while not wait([watching], timeout=0.5).done and not fleet.summary:
            apps.check_not_failed()
        if not watching.done():
            where = f"the Ray cluster at {ray_address}" if ray_address else "this machine"
            summary = [*fleet.summary, f"Replicas  {replicas} on {where}, each as above"]
            text = banner(summary, fleet.frontend.model, server.url, settings)
            print(text, file=sys.stderr, flush=True)
        watching.result()
