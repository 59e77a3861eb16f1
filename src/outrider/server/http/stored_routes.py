"""The routes that read and delete stored responses. Another key's are simply not found."""

import json

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.api.errors import RequestError, check_choice, check_count
from outrider.server.dialects.store import StoredResponse
from outrider.server.http.auth import CONTEXT_KEY
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState

_MAX_PAGE = 100


def add_stored_routes(app: FastAPI, state: AppState) -> None:
    def find(request: Request, response_id: str) -> StoredResponse:
        if not (stored := state.responses.get(request.scope[CONTEXT_KEY].key, response_id)):
            raise HTTPException(404, f"no response with the id {response_id[:100]!r} is stored")
        return stored

    @app.get("/responses/{response_id}", include_in_schema=False)
    @app.get("/v1/responses/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        """A stored response."""
        if request.query_params.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed again", "stream")
        return Response(find(request, response_id).response, media_type="application/json")

    @app.delete("/responses/{response_id}", include_in_schema=False)
    @app.delete("/v1/responses/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        """Forget a stored response."""
        find(request, response_id)
        state.responses.delete(request.scope[CONTEXT_KEY].key, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get("/responses/{response_id}/input_items", include_in_schema=False)
    @app.get("/v1/responses/{response_id}/input_items")
    async def input_items(
        request: Request, response_id: str, after: str = "", limit: str = "20", order: str = "desc"
    ) -> Response:
        """A page of the items that a stored response was made from."""
        count = int(limit) if limit.isdecimal() and len(limit) < 10 else limit
        check_count("limit", count, 1, _MAX_PAGE, RequestError)
        check_choice("order", order, ("asc", "desc"), RequestError)
        items, run = find(request, response_id).input, state.models.executor.run
        return await run(len(items), _page, items, after, int(count), order == "desc")


def _page(stored: bytes, after: str, limit: int, newest_first: bool) -> Response:
    items = json.loads(stored)[:: -1 if newest_first else 1]
    places = (place for place, item in enumerate(items, start=1) if item["id"] == after)
    if (start := next(places, None) if after else 0) is None:
        raise RequestError("after must be the id of one of the items", "after")
    page = items[start : start + limit]
    first, last = (page[end]["id"] if page else None for end in (0, -1))
    ends = {"first_id": first, "last_id": last, "has_more": start + limit < len(items)}
    return json_response({"object": "list", "data": page} | ends)
