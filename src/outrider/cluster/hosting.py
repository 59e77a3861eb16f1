"""Puts replicas on a Ray cluster for as long as the command runs."""

import contextlib
import logging
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatusOverview

from outrider.api.config import BackendName, Config
from outrider.api.errors import ConfigError, EngineError, first_line
from outrider.backends.selection import gpus_on_offer
from outrider.cluster import loopback
from outrider.cluster.deployment import QUIET, RayRemote, bound_replicas
from outrider.cluster.placement import require_a_gpu_each, room_for, threads_each
from outrider.loading.loader import load, load_planned
from outrider.loading.plan import plan_load
from outrider.server.settings import ServerSettings
from outrider.system.machine import usable_cores

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def connected(config: Config, replicas: int, address: str | None) -> Iterator[Config]:
    """Join a Ray cluster, or start one, and yield the config with threads and back end chosen."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    stop = signal.getsignal(signal.SIGTERM)
    try:
        config = _join(config, replicas, address) if address else _start(config, replicas)
        signal.signal(signal.SIGTERM, stop)  # Ray has put its own there
        yield config
    finally:
        ray.shutdown()


def _start(config: Config, replicas: int) -> Config:
    cores = usable_cores()
    threads = config.threads or threads_each(replicas, [cores])
    if replicas * threads > cores:
        logger.warning("The replicas' %d threads must share %d cores", replicas * threads, cores)
    config = replace(config, threads=threads)
    gpus = gpus_on_offer(config)
    if config.asks_for_gpu:
        require_a_gpu_each(replicas, gpus, "this machine")
    # A first load downloads, packs and times once for all, and refuses in one line.
    if not gpus:
        load(config).close()
        loopback.start_cluster(replicas * threads)
        return config
    loopback.start_cluster(replicas * threads, gpus)
    # In a worker that then ends, since a process keeps some of a GPU for as long as it lives.
    trial = ray.remote(num_gpus=1, max_calls=1, max_retries=0)(_load_once)
    try:
        backend = ray.get(trial.remote(config, replicas, gpus))
    except RayError as error:
        raise EngineError(first_line(getattr(error, "cause", None) or error)) from None
    return replace(config, backend=backend)


def _load_once(config: Config, replicas: int, gpus: int) -> BackendName:
    choice = plan_load(replace(config, threads=None))  # which a GPU would call idle
    if on_gpu := choice.target.is_on_gpu:
        require_a_gpu_each(replicas, gpus, "this machine")
    else:  # the timings that it leaves in the cache hold for one number of threads
        choice = plan_load(config := replace(config, backend="cpu"))
    load_planned(config, choice).close()
    return "torch" if on_gpu else "cpu"


def _join(config: Config, replicas: int, address: str) -> Config:
    try:
        if address != "auto":  # Ray would keep trying for many minutes
            where = urlsplit(f"//{address}")
            socket.create_connection((where.hostname, where.port or 0), _CONNECT_SECONDS).close()
        ray.init(address, logging_level="ERROR")
    except Exception as error:  # Ray has many kinds for this
        raise ConfigError(f"cannot join a Ray cluster at {address}: {first_line(error)}") from None
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if config.asks_for_gpu:
        require_a_gpu_each(replicas, gpus, "the cluster")
    elif gpus and not config.named_backend:
        logger.warning("The replicas run on CPUs; --device cuda gives each a GPU of the cluster")
    cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    threads = config.threads or threads_each(replicas, cpus)
    if (room := room_for(threads, cpus)) < replicas:
        logger.warning("The cluster has CPUs for %d replicas, and the rest wait for more", room)
    return replace(config, threads=threads)


class ReplicaApps:
    """Deploys a Serve application for each replica, replacing any earlier ones of this `name`."""

    def __init__(self, name: str, config: Config, settings: ServerSettings, replicas: int) -> None:
        self._prefix = f"{name}-"
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        self.close()
        targets = [
            serve.RunTarget(replica, f"{self._prefix}{number}", route_prefix=None)
            for number, replica in enumerate(bound_replicas(config, settings, replicas))
        ]
        handles = serve.run_many(targets, wait_for_applications_running=False)
        self.remotes = [*map(RayRemote, handles)]

    def check_not_failed(self) -> None:
        """Raise once Ray Serve has given up on every replica."""
        states = self._states().values()
        if all(state.status == "DEPLOY_FAILED" for state in states):
            [deployment] = next(iter(states)).deployments.values()
            reason = deployment.message.strip().rpartition("\n")[2]
            raise EngineError(f"no replica could start: {reason}")

    def close(self) -> None:
        for name in self._states():
            serve.delete(name, _blocking=False)
        while self._states():
            time.sleep(0.1)

    def _states(self) -> dict[str, ApplicationStatusOverview]:
        everyones = serve.status().applications
        return {name: state for name, state in everyones.items() if name.startswith(self._prefix)}
