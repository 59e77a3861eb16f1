"""Bodies in and replies out. A client that goes away cancels its request, in any phase."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import Response
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.core.errors import EngineError
from outrider.core.results import Chunk
from outrider.server.errors import describe_invalid_body, error_body
from outrider.server.replies import Json, ReplyWriter

MAX_BODY_BYTES = 16 << 20
KEEP_ALIVE_SECONDS = 15.0

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


async def read_body(request: Request, shape: type[Body]) -> Body:
    """JSON whatever the content type says, since `curl -d` calls it a form."""
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request body is over {MAX_BODY_BYTES >> 20} MiB")
    try:
        return shape.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise describe_invalid_body(error) from None


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Server-sent events, with comments that keep the connection open through a long wait."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None], writer: ReplyWriter) -> None:
        super().__init__()
        self._chunks = chunks
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await write(": keep-alive\n\n")

        async def relay() -> None:
            pinging = asyncio.create_task(keep_alive())
            try:
                async for event in self._events():
                    await write(f"data: {json.dumps(event, separators=(',', ':'))}\n\n")
            finally:
                pinging.cancel()
                await self._chunks.aclose()
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

        with contextlib.suppress(ClientDisconnect):
            await unless_disconnected(receive, relay())

    async def _events(self) -> AsyncIterator[Json]:
        for event in self._writer.opening_events():
            yield event
        try:
            async for chunk in self._chunks:
                for event in self._writer.events(chunk):
                    yield event
        except EngineError as error:
            yield error_body(error)
