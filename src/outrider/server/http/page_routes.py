"""The web UI's routes. They change with it, and are no part of the public API."""

from collections.abc import Collection

from fastapi import FastAPI, Request, Response
from starlette.routing import Route

from outrider.server.http.handler import PostHandler
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState
from outrider.server.page.files import files_by_path
from outrider.server.page.reply import ReplyBody
from outrider.speculation.advice import REASONS_IN_WORDS


def add_page(app: FastAPI, state: AppState) -> Collection[str]:
    """Add the web UI's routes, and return the paths that need no API key."""

    async def describe(_request: Request) -> Response:
        engine = state.require_open()
        engine.check_health()
        frontend = engine.frontend
        response = json_response(
            {
                "model": frontend.model.config.name,
                "chats": frontend.model.chat_format is not None,
                "temperature": frontend.model.defaults.get("temperature"),
                "drafters": frontend.drafters,
                "reasons": REASONS_IN_WORDS,
                "engines": await engine.snapshots(),
            }
        )
        response.headers["cache-control"] = "no-store"
        return response

    app.routes.append(Route("/page/reply", PostHandler(state, ReplyBody), methods=["POST"]))
    app.add_route("/page/state", describe)
    for path, file in files_by_path().items():
        app.add_route(path, file.respond)
    return files_by_path().keys()
