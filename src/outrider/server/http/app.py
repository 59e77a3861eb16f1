"""Builds the ASGI app, with all its routes."""

from functools import cache
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from outrider.server.dialects import inspection
from outrider.server.dialects.anthropic import CountTokensBody, MessagesBody
from outrider.server.dialects.base import GenerationBody, QueryBody
from outrider.server.dialects.chat import ChatBody
from outrider.server.dialects.completions import CompletionBody
from outrider.server.dialects.llama_cpp import InfillBody, NativeBody
from outrider.server.dialects.model_names import require_served
from outrider.server.dialects.responses import ResponsesBody
from outrider.server.dialects.tokens import DetokenizeBody, TokenizeBody
from outrider.server.http.auth import AuthMiddleware
from outrider.server.http.errors import add_error_handlers
from outrider.server.http.handler import PostHandler
from outrider.server.http.openapi import specification
from outrider.server.http.page_routes import add_page
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState

POST_ROUTES: dict[str, type[GenerationBody | QueryBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/completion": NativeBody,
    "/completions": NativeBody,
    "/infill": InfillBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def create_app(state: AppState, loopback_port: int | None = None) -> ASGIApp:
    """Build the app. Give `loopback_port` if only this machine can reach the server's port."""
    app, settings = FastAPI(title="Outrider", openapi_url=None), state.settings
    add_error_handlers(app)
    for path, body_type in POST_ROUTES.items():
        app.routes.append(Route(path, PostHandler(state, body_type), methods=["POST"]))
    _add_get_routes(app, state)
    page_files = add_page(app, state) if settings.page else ()
    guarded = AuthMiddleware(app, settings, page_files, loopback_port)
    if not settings.allowed_origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
        allow_credentials=settings.allow_credentials,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _add_get_routes(app: FastAPI, state: AppState) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        """200 when ready; 503 while loading or stopping, and once the engine has failed."""
        state.require_open().check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(await state.engine.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models")
    async def models() -> Response:
        """The one model, under each of its names."""
        cards = inspection.model_cards(state.frontend, state.started_at)
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The one model, under any name that is not another model's."""
        require_served(name, state.frontend.model.config)
        return json_response(inspection.model_card(state.frontend, state.started_at, name))

    @app.get("/props")
    async def props() -> Response:
        """The model and its defaults, as llama.cpp describes them."""
        return json_response(inspection.properties(state.frontend, state.engine.max_running))

    @app.get("/slots")
    async def slots(fail_on_no_slot: str = "") -> Response:
        """What each slot of the running batch is doing, as llama.cpp describes it."""
        described = await state.engine.slots()
        if fail_on_no_slot not in ("", "0") and all(s["is_processing"] for s in described):
            raise HTTPException(503, "no slot available")
        return json_response(described)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(spec())

    @cache
    def spec() -> dict[str, Any]:
        return specification(app.openapi(), POST_ROUTES, secured=bool(state.settings.api_keys))
