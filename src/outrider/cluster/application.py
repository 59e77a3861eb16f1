"""The whole server as one Ray Serve application, for KubeRay and `serve deploy`."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.api.config import Config
from outrider.cluster.arguments import read_arguments
from outrider.cluster.deployment import QUIET, UNLIMITED, RayRemote, bound_replicas
from outrider.cluster.fleet import Fleet
from outrider.cluster.loopback import confine_replica
from outrider.server.http.app import create_app
from outrider.server.http.state import AppState
from outrider.server.settings import KEY_VARIABLE, ServerSettings


def build(args: Mapping[str, Any]) -> Any:
    config, settings, replicas = read_arguments(args)
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=UNLIMITED,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config=QUIET,
    )
    return ingress.bind(config, settings, bound_replicas(config, settings, replicas))


class Ingress:
    def __init__(
        self, config: Config, settings: ServerSettings, handles: list[DeploymentHandle]
    ) -> None:
        confine_replica()
        # Read here, so that the key is not stored with the application.
        if KEY_VARIABLE in os.environ and not settings.api_keys:
            keys = os.environ[KEY_VARIABLE].split(",")
            settings = replace(settings, api_keys=[key.strip() for key in keys])
        state, fleet = AppState(settings), Fleet(config, [*map(RayRemote, handles)])
        self._response = _Routes(create_app(state))
        self._watching = asyncio.create_task(fleet.watch(state.open))

    async def __call__(self, _request: Request) -> Response:
        return self._response

    async def check_health(self) -> None:
        if self._watching.done():
            self._watching.result()


class _Routes(Response):
    """Runs the app as a response, which gets Serve's raw connection to stream and see it close."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
