"""Reads a JSON body within limits, and says what is wrong with one that does not fit its shape."""

import asyncio
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import Field, ValidationError
from starlette.exceptions import HTTPException

from outrider.core.errors import RequestError
from outrider.core.json_limits import check_structure
from outrider.server.admission import Place
from outrider.server.fields import Shape, check_fields

MAX_BODY_BYTES = 16 << 20
UPLOAD_SILENCE_SECONDS = 60.0
_INLINE_BYTES = 64 << 10

Body = TypeVar("Body", bound=Shape)
Item = TypeVar("Item")
# Stop at a list's first bad item: describing millions of them takes gigabytes.
ListOf = Annotated[list[Item], Field(fail_fast=True)]

# For these, any one of pydantic's complaints would mention only one of the forms.
_UNIONS = {
    "prompt": "text or a list of token ids, or a list of such prompts",
    "stop": "a string or a list of strings",
    "logprobs": "a boolean, or for completions a number",
    "logit_bias": "an object from integer token ids to numbers, or a list of such pairs",
    "prediction": '{"type": "content", "content": text or a list of text parts}',
}
_PLAIN_TYPES = {"str", "int", "bool", "float"}


async def read_body(request: Request, shape: type[Body], place: Place) -> Body:
    """JSON whatever the content type says, since `curl -d` calls it a form."""
    data = await _receive(request, place)
    if len(data) <= _INLINE_BYTES:
        return parse_body(data, shape)
    return await asyncio.to_thread(parse_body, data, shape)


def parse_body(data: bytes, shape: type[Body]) -> Body:
    check_structure(data, "the request body")
    try:
        body = shape.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _described(error) from None
    check_fields(body)
    return body


async def _receive(request: Request, place: Place) -> bytes:
    too_large = HTTPException(413, f"the request body is over {MAX_BODY_BYTES >> 20} MiB")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > MAX_BODY_BYTES:
        raise too_large
    pieces, stream = list[bytes](), request.stream()
    try:
        while True:
            async with asyncio.timeout(UPLOAD_SILENCE_SECONDS):
                if not (piece := await anext(stream, b"")):
                    return b"".join(pieces)
            place.hold_more_bytes(len(piece))
            pieces.append(piece)
            if place.bytes > MAX_BODY_BYTES:
                raise too_large
    except TimeoutError:
        raise HTTPException(408, "the rest of the request body never came") from None


def _described(error: ValidationError) -> RequestError:
    problems = error.errors(include_input=False, include_url=False)
    first = problems[0]["loc"][:1]
    # Of a union's complaints, the deepest comes from the form that was meant.
    problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    reason = problem["msg"].removeprefix("Value error, ")[:300]
    if not first:
        return RequestError(f"invalid request body: {reason}")
    param, steps = str(first[0]), problem["loc"][1:]
    if param in _UNIONS and problem["type"] not in ("missing", "too_long", "value_error"):
        reason, steps = f"Input should be {_UNIONS[param]}", ()
    return RequestError(f"{param}{''.join(map(_path_step, steps))}: {reason}", param)


def _path_step(step: Any) -> str:
    """Pydantic's path also names the members of unions, which mean nothing to a client."""
    if isinstance(step, int):
        return f"[{step}]"
    is_field = step.isidentifier() and step.islower() and step not in _PLAIN_TYPES
    return f".{step[:100]}" if is_field else ""
