"""Builds the ASGI app, with all its routes and their OpenAPI description."""

from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.api.suggestions import did_you_mean
from outrider.server.dialects.anthropic.messages import CountTokensBody, MessagesBody
from outrider.server.dialects.base import GenerationBody, Json, RequestBody
from outrider.server.dialects.chat import ChatBody
from outrider.server.dialects.completions import CompletionBody
from outrider.server.dialects.llama_cpp import InfillBody, NativeBody
from outrider.server.dialects.ollama.request import OllamaBody, OllamaChatBody, OllamaGenerateBody
from outrider.server.dialects.pooling import POOLING_ROUTES
from outrider.server.dialects.responses.request import InputTokensBody, ResponsesBody
from outrider.server.dialects.tokens import (
    ApplyTemplateBody,
    ChatTokensBody,
    DetokenizeBody,
    TokenizeBody,
)
from outrider.server.http.auth import OPEN_PATHS, AuthMiddleware
from outrider.server.http.errors import add_error_handlers
from outrider.server.http.handler import PostHandler
from outrider.server.http.model_routes import add_model_routes
from outrider.server.http.ollama_routes import add_ollama_routes
from outrider.server.http.page_routes import add_page
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState
from outrider.server.http.stored_routes import add_stored_routes

POST_ROUTES: dict[str, type[RequestBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/chat/completions/input_tokens": ChatTokensBody,
    "/v1/responses": ResponsesBody,
    "/v1/responses/input_tokens": InputTokensBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/completion": NativeBody,
    "/completions": NativeBody,
    "/infill": InfillBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/apply-template": ApplyTemplateBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": OllamaGenerateBody,
    **POOLING_ROUTES,
}
_REFUSALS = {
    "400": "The request is invalid, or past a limit",
    "401": "The API key is missing or wrong",
    "404": "The request names another model, or a response that is not stored",
    "408": "The body stopped coming",
    "413": "The body is too large",
    "429": "The queue is full",
    "500": "The model cannot be loaded",
    "503": "The server is loading or stopping",
}
# Other servers' routes, with which a request would write files or open a path of its choice.
_OPERATORS_WORK = {
    "/api/delete": "run `outrider rm` there",
    **dict.fromkeys(("/api/create", "/api/copy"), "name the model in the server's config file"),
    **dict.fromkeys(
        ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), "start it with --lora-modules"
    ),
}
_JSON: Json = {"application/json": {"schema": {}}}


def create_app(state: AppState, loopback_port: int | None = None) -> ASGIApp:
    """Build the app. Give `loopback_port` if only this machine can reach the server's port."""
    app, settings = FastAPI(title="Outrider", openapi_url=None), state.settings
    add_error_handlers(app)
    # As in llama.cpp, the /v1 may be left out, except that /completions is its own route.
    bare = {path.removeprefix("/v1"): body_type for path, body_type in POST_ROUTES.items()}
    for path, body_type in (bare | POST_ROUTES).items():
        app.routes.append(Route(path, PostHandler(state, body_type), methods=["POST"]))
    _add_get_routes(app, state)
    add_model_routes(app, state)
    add_ollama_routes(app, state)
    add_stored_routes(app, state)
    app.router.default = _refusal_of_unknown_routes(app)
    page_files = add_page(app, state) if settings.page else ()
    guarded = AuthMiddleware(app, settings, page_files, loopback_port)
    if not settings.allowed_origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
        allow_credentials=settings.allow_credentials,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _refusal_of_unknown_routes(app: FastAPI) -> ASGIApp:
    listed = [r for r in app.routes if isinstance(r, APIRoute) and r.include_in_schema]
    gets, posts = ([r.path for r in listed if how in (r.methods or ())] for how in ("GET", "POST"))
    posts = [*POST_ROUTES, *posts]
    served = f"POST {', '.join(posts)}; GET {', '.join(gets)}"

    async def refuse(scope: Scope, _receive: Receive, _send: Send) -> None:
        path = scope["path"][:200]
        if advice := _OPERATORS_WORK.get(path):
            raise HTTPException(404, f"a request cannot change this server's models; {advice}")
        hint = did_you_mean(path, [*posts, *gets]) or "."
        raise HTTPException(404, f"{path!r} is not a route{hint} This server has {served}")

    return refuse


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
        text, started = await state.models.metrics(), str(state.started_at)
        headers = {"Process-Start-Time-Unix": started}  # as in llama.cpp
        return Response(text, headers=headers, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(spec())

    @cache
    def spec() -> dict[str, Any]:
        return _specification(app.openapi(), secured=bool(state.settings.api_keys))


def _specification(base: Json, secured: bool) -> Json:
    """Add the POST routes, whose bodies are read by hand, to what FastAPI knows of the others."""
    references, definitions = models_json_schema(
        [(body_type, "validation") for body_type in POST_ROUTES.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Any] = dict(base["paths"])
    for path, body_type in POST_ROUTES.items():
        kind = "application/x-ndjson" if issubclass(body_type, OllamaBody) else "text/event-stream"
        streams: Json = {kind: {}} if issubclass(body_type, GenerationBody) else {}
        body = {"application/json": {"schema": references[body_type, "validation"]}}
        operation = {
            "summary": (body_type.__doc__ or "").partition("\n")[0],
            "requestBody": {"required": True, "content": body},
            "responses": {"200": {"description": "The reply", "content": _JSON | streams}},
        }
        paths[path] = {"post": operation}
    for path, operations in paths.items():
        for operation in operations.values():
            refusals = {code: {"description": d, "content": _JSON} for code, d in _REFUSALS.items()}
            operation["responses"] = {"200": operation["responses"]["200"]} | refusals
            operation["security"] = [{"key": []}] if secured and path not in OPEN_PATHS else []
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return base | {
        "info": {"title": "Outrider", "version": version("outrider")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
    }
