"""The routes."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from outrider.frontend.frontend import Frontend
from outrider.server import inspection
from outrider.server.body import parse_body
from outrider.server.dialects.anthropic import CountTokensBody, MessagesBody
from outrider.server.dialects.base import GenerationBody, QueryBody
from outrider.server.dialects.chat import ChatBody
from outrider.server.dialects.completions import CompletionBody
from outrider.server.dialects.llama_cpp import InfillBody, NativeBody
from outrider.server.dialects.responses import ResponsesBody
from outrider.server.dialects.tokens import DetokenizeBody, TokenizeBody
from outrider.server.errors import add_error_handlers
from outrider.server.exchange import Exchange
from outrider.server.gate import Gate
from outrider.server.model_names import require_served
from outrider.server.openapi import specification
from outrider.server.page.routes import add_page
from outrider.server.site import Site
from outrider.server.transport import json_response, unless_disconnected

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


def create_app(site: Site) -> ASGIApp:
    app, settings = FastAPI(title="Outrider", openapi_url=None), site.settings
    add_error_handlers(app)
    for path, shape in POST_ROUTES.items():
        app.add_route(path, _post_route(site, shape), ["POST"])
    _add_get_routes(app, site)
    page_files = add_page(app, site) if settings.page else ()
    gated = Gate(app, site, page_files)
    if not settings.allowed_origins:
        return gated
    return CORSMiddleware(
        gated,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
        allow_credentials=settings.allow_credentials,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _post_route(
    site: Site, shape: type[GenerationBody | QueryBody]
) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        if issubclass(shape, GenerationBody):
            return Exchange(site, shape)
        with site.place() as place:
            data = await site.receive(request, place)
            answering = site.frontend.lanes.run(len(data), _answer, site.frontend, shape, data)
            return await unless_disconnected(request.receive, answering)

    return route


def _answer(frontend: Frontend, shape: type[QueryBody], data: bytes) -> Response:
    body = parse_body(data, shape, frontend.model.reasons)
    require_served(body.model, frontend.model.config)
    return json_response(body.answer(frontend))


def _add_get_routes(app: FastAPI, site: Site) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        """200 when ready; 503 while loading or stopping, and once the engine has failed."""
        site.require_open().require_alive()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(await site.engines.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models")
    async def models() -> Response:
        """The one model, under each of its names."""
        cards = inspection.model_cards(site.frontend, site.started_at)
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The one model, under any name that is not another model's."""
        require_served(name, site.frontend.model.config)
        return json_response(inspection.model_card(site.frontend, site.started_at, name))

    @app.get("/props")
    async def props() -> Response:
        """The model and its defaults, as llama.cpp describes them."""
        return json_response(inspection.properties(site.frontend, site.engines.places))

    @app.get("/slots")
    async def slots(fail_on_no_slot: str = "") -> Response:
        """What each place in the batch is doing."""
        described = await site.engines.slots()
        if fail_on_no_slot not in ("", "0") and all(s["is_processing"] for s in described):
            raise HTTPException(503, "no slot available")
        return json_response(described)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(spec())

    @cache
    def spec() -> dict[str, Any]:
        return specification(app.openapi(), POST_ROUTES, secured=bool(site.settings.api_keys))
