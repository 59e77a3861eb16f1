"""Replicas as Ray Serve deployments.

Each is a deployment of its own. Serve then places, watches and replaces it, and the ingress can
still address it, for routing, replay and metrics, through an ordinary handle.
"""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from outrider.api.config import Config
from outrider.api.errors import first_line
from outrider.backends.cpu.set_trial import without_a_trial
from outrider.cluster.loopback import confine_replica
from outrider.cluster.protocol import ReplicaLostError
from outrider.cluster.replica import Replica
from outrider.loading.loader import LoadedModel, load, load_planned
from outrider.loading.plan import plan_load
from outrider.server.settings import ServerSettings
from outrider.service.service import Service
from outrider.system.machine import usable_cores

QUIET = {"log_level": "WARNING", "enable_access_log": False}
# The ingress does the limiting, and a request that Serve held back would wait unseen.
UNLIMITED = 1 << 30


class PlacedReplica(Replica):
    """Loads the model within its share of the node that Ray has placed it on."""

    def __init__(self, config: Config, replicas: int) -> None:
        confine_replica()
        if config.asks_for_gpu:  # it has that to itself, and its threads are only a reservation
            model = load(replace(config, threads=None))
        else:
            model = _load_beside_others(config, replicas)
        super().__init__(Service(model))


def _load_beside_others(config: Config, replicas: int) -> LoadedModel:
    assert config.threads
    here = ray.get_runtime_context().get_node_id()
    [cpus] = (node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    tenants = min(replicas, int(cpus // config.threads))
    # Ray counts hyperthreads as CPUs, and spinning threads must not share cores.
    config = replace(config, threads=min(config.threads, max(usable_cores() // tenants, 1)))
    # Trials of their own could end differently, and replicas that round differently cannot take
    # over each other's replies.
    with without_a_trial():
        choice = plan_load(config, tenants)
    return load_planned(config, choice)


def bound_replicas(config: Config, settings: ServerSettings, count: int) -> list[Any]:
    # Left to choose, a replica would take a GPU that it has not reserved.
    config = replace(config, backend=config.named_backend or "cpu")
    deployment = serve.deployment(
        PlacedReplica,
        ray_actor_options={"num_cpus": config.threads, "num_gpus": int(config.asks_for_gpu)},
        max_ongoing_requests=UNLIMITED,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config=QUIET,
    )
    return [deployment.options(name=f"replica-{n}").bind(config, count) for n in range(count)]


class RayRemote:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def call(self, method: str, *arguments: object) -> Any:
        with self._request(method, arguments, stream=False) as response:
            return await response

    async def stream(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        with self._request(method, arguments, stream=True) as response:
            async for item in response:
                yield item

    @contextlib.contextmanager
    def _request(self, method: str, arguments: tuple[object, ...], stream: bool) -> Iterator[Any]:
        response = self._handle.options(method_name=method, stream=stream).remote(*arguments)
        try:
            yield response
        except (RayError, RayServeException) as error:
            raise ReplicaLostError(first_line(getattr(error, "cause", None) or error)) from None
        except BaseException:
            response.cancel()
            raise
