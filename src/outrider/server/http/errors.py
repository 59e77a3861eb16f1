"""Turns every failure into an error response, in the dialect of its route."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.api.errors import (
    ContextLengthError,
    EngineClosedError,
    EngineError,
    OutriderError,
    RequestError,
)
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
_OUT_OF_MEMORY = HTTPException(503, "the server is out of memory; try again later")
_UNEXPECTED = EngineError("internal error; the server's log says why")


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
    if path.startswith("/api/"):
        return {"error": message}
    if path.removeprefix("/v1").startswith("/messages"):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        if isinstance(error, ContextLengthError):  # Claude Code reads these numbers, and compacts.
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
        return {"type": "error", "error": {"type": kind, "message": message}}
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    llama_cpp = path == "/v1/health" or not path.startswith("/v1/")
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    details: dict[str, Any] = {"message": message, "type": kind, "param": param}
    if isinstance(error, ContextLengthError):
        details |= {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
        details["type"] = "exceed_context_size_error" if llama_cpp else kind
    return {"error": details | {"code": status if llama_cpp else code}}


def error_response(error: Exception, path: str) -> Response:
    status = status_of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    headers |= {"Retry-After": "1"} if status in (429, 503) else {}
    # ASCII, because a message may quote input that is not valid Unicode.
    content = json.dumps(error_body(error, path))
    return Response(content, status, headers, media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    for kind in (Exception, MemoryError, OutriderError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_WENT_AWAY)
    if not isinstance(error, OutriderError | HTTPException):
        error = _OUT_OF_MEMORY if isinstance(error, MemoryError) else _UNEXPECTED
    return error_response(error, request.scope["path"])
