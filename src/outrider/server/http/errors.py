"""Turns every failure into an error response, in the dialect of its route."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.api.errors import EngineClosedError, EngineError, OutriderError, RequestError
from outrider.server.dialects.model_names import MODEL_NOT_FOUND

CLIENT_WENT_AWAY = 499

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_ROUTES = "/v1/messages"


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, EngineClosedError):
        return 503
    if isinstance(error, RequestError):
        return 404 if error.code == MODEL_NOT_FOUND else 400
    return 500


def error_body(error: Exception, path: str) -> dict[str, Any]:
    status = status_of(error)
    message = error.detail if isinstance(error, HTTPException) else str(error)
    if path.startswith(_ANTHROPIC_ROUTES):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    llama_cpp = path == "/v1/health" or not path.startswith("/v1/")
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    details = {"message": message, "type": kind, "param": param}
    return {"error": details | {"code": status if llama_cpp else code}}


def error_response(error: Exception, path: str) -> Response:
    status = status_of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    headers |= {"Retry-After": "1"} if status in (429, 503) else {}
    # ASCII, because a message may quote input that is not valid Unicode.
    content = json.dumps(error_body(error, path))
    return Response(content, status, headers, media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    async def explain(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    async def went_away(_request: Request, _error: Exception) -> Response:
        return Response(status_code=CLIENT_WENT_AWAY)

    async def unexpected(request: Request, _error: Exception) -> Response:
        return await explain(request, EngineError("internal error; the server's log says why"))

    async def out_of_memory(request: Request, _error: Exception) -> Response:
        return await explain(
            request, HTTPException(503, "the server is out of memory; try again later")
        )

    app.add_exception_handler(Exception, unexpected)
    app.add_exception_handler(MemoryError, out_of_memory)
    app.add_exception_handler(OutriderError, explain)
    app.add_exception_handler(HTTPException, explain)
    app.add_exception_handler(ClientDisconnect, went_away)
