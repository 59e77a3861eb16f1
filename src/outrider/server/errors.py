"""Every failure, in OpenAI's error shape."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.core.errors import EngineError, RequestError

CLIENT_WENT_AWAY = 499
# For these, pydantic's first complaint would mention only one of the forms.
_UNIONS = {
    "prompt": "text or a list of token ids",
    "stop": "a string or a list of strings",
    "logprobs": "a boolean, or for completions a number",
    "prediction": '{"type": "content", "content": text or a list of text parts}',
}


def error_body(error: Exception) -> dict[str, Any]:
    details = {"message": str(error), "type": "server_error", "param": None, "code": None}
    if isinstance(error, RequestError):
        details |= {"type": "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": details}


def error_response(status: int, error: Exception) -> Response:
    # ASCII, because a message may quote input that is not valid Unicode.
    return Response(json.dumps(error_body(error)), status, media_type="application/json")


def describe_invalid_body(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False, include_url=False)[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return RequestError(f"invalid request body: {reason}")
    param = str(problem["loc"][0])
    if param in _UNIONS and problem["type"] != "missing":
        reason = f"Input should be {_UNIONS[param]}"
    index = "".join(f"[{step}]" for step in problem["loc"] if isinstance(step, int))
    return RequestError(f"{param}{index}: {reason}", param)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def bad_request(_: Request, error: RequestError) -> Response:
        return error_response(400, error)

    @app.exception_handler(EngineError)
    async def engine_failure(_: Request, error: EngineError) -> Response:
        return error_response(500, error)

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, RequestError(error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def went_away(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_WENT_AWAY)
