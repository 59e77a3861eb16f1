"""The web UI's routes. They change with it, and are no part of the public API."""

import hashlib
from collections.abc import Collection, Mapping
from functools import cache
from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from outrider.server.dialects.base import Json
from outrider.server.http.handler import PostHandler
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState
from outrider.server.models.base import Models
from outrider.server.models.slot import ModelSlot
from outrider.server.page.reply import ReplyBody
from outrider.service.pooling import PoolingService
from outrider.speculation.advice import REASONS_IN_WORDS

# Our own table, since the system's may call a script plain text, which a browser will not run.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Asked for again each time, so that an upgrade never mixes old modules with new.
    "cache-control": "no-cache",
}


class File:
    """Serves one of the web UI's files, which hold no secret and so need no API key."""

    def __init__(self, content: bytes, media_type: str) -> None:
        self._content, self._media_type = content, media_type
        self._headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}

    async def respond(self, request: Request) -> Response:
        if self._headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=self._headers)
        return Response(self._content, headers=self._headers, media_type=self._media_type)


@cache
def files_by_path() -> Mapping[str, File]:
    files = {}
    for entry in (resources.files("outrider.server.page") / "static").iterdir():
        if media_type := _TYPES.get(PurePath(entry.name).suffix):
            path = "/" if entry.name == "index.html" else f"/page/{entry.name}"
            files[path] = File(entry.read_bytes(), media_type)
    return files


def add_page(app: FastAPI, state: AppState) -> Collection[str]:
    """Add the web UI's routes, and return the paths that need no API key."""

    async def describe(request: Request) -> Response:
        described = await _state_of(state.require_open(), request.query_params.get("model"))
        response = json_response(described)
        response.headers["cache-control"] = "no-store"
        return response

    app.routes.append(Route("/page/reply", PostHandler(state, ReplyBody), methods=["POST"]))
    app.add_route("/page/state", describe)
    for path, file in files_by_path().items():
        app.add_route(path, file.respond)
    return files_by_path().keys()


async def _state_of(models: Models, name: str | None) -> Json:
    """Describe a model that generates. The page polls this, so it loads none and keeps none."""
    models.check_health()
    slots = [s for s in await models.listed() if s.description and s.description.task == "generate"]
    choices = {adapter or slot.offer.name: slot for slot in slots for adapter in _adapters(slot)}
    if not choices:
        raise HTTPException(503, "it has no model that generates text")
    if name not in choices:
        name = max(choices, key=lambda each: _fitness(choices[each]))
    description, engine = choices[name].description, choices[name].served
    assert description
    assert not isinstance(engine, PoolingService)
    return {
        "model": name,
        "models": [*choices],
        "loaded": engine is not None,
        "chats": description.chat_template is not None,
        "temperature": description.defaults.get("temperature"),
        "drafters": engine.frontend.drafters if engine else {},
        "reasons": REASONS_IN_WORDS,
        "engines": await engine.snapshots() if engine else {},
    }


def _adapters(slot: ModelSlot) -> list[str | None]:
    return [None, *(each.name for each in slot.offer.config.adapters)]


def _fitness(slot: ModelSlot) -> tuple[bool, bool]:
    """Rank the models that the page could begin with."""
    return bool(slot.served), bool(slot.description and slot.description.chat_template)
