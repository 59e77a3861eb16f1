"""The page's routes. They change with the page, and are no part of the API."""

from collections.abc import Collection

from fastapi import FastAPI, Request, Response

from outrider.server.exchange import Exchange
from outrider.server.page.files import files_by_path
from outrider.server.page.reply import ReplyBody
from outrider.server.site import Site
from outrider.server.transport import json_response
from outrider.speculation.advice import REASONS_IN_WORDS


def add_page(app: FastAPI, site: Site) -> Collection[str]:
    """Gives the paths that need no key."""

    async def reply(_request: Request) -> Response:
        return Exchange(site, ReplyBody)

    async def state(_request: Request) -> Response:
        engines = site.require_open()
        engines.require_alive()
        frontend = engines.frontend
        response = json_response(
            {
                "model": frontend.model.config.name,
                "chats": frontend.model.chat_format is not None,
                "temperature": frontend.model.defaults.get("temperature"),
                "drafters": frontend.drafters,
                "reasons": REASONS_IN_WORDS,
                "engines": await engines.snapshots(),
            }
        )
        response.headers["cache-control"] = "no-store"
        return response

    app.add_route("/page/reply", reply, ["POST"])
    app.add_route("/page/state", state)
    for path, file in files_by_path().items():
        app.add_route(path, file.respond)
    return files_by_path().keys()
