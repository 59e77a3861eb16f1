"""Replies out, whole or streamed. Long waits are kept alive, and a client that leaves cancels."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.core.errors import OutriderError
from outrider.server.dialects.base import Json, Writer
from outrider.server.errors import error_body
from outrider.server.generation import Generation

KEEP_ALIVE_SECONDS = 15.0
# Proxies commonly give up after a minute. Until then a whole reply can still get any status.
SILENT_SECONDS = 45.0
_INLINE_LOGPROBS = 200

Result = TypeVar("Result")

# ASCII, because text from a file's name or a client need not be valid Unicode.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(content: Any) -> Response:
    return Response(_encode(content), media_type="application/json")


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


class Line:
    """One request's way out. `begun` once its status has been sent."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.begun = False
        self._scope, self._receive, self._send = scope, receive, send

    async def stream(self, generation: Generation, writer: Writer) -> None:
        """As server-sent events. A late failure is the last of them."""

        def framed(events: list[Json]) -> str:
            if writer.names_events:
                return "".join([f"event: {e['type']}\ndata: {_encode(e)}\n\n" for e in events])
            return "".join([f"data: {_encode(event)}\n\n" for event in events])

        await self._begin(b"text/event-stream")
        await self._write(framed(writer.opening_events()))
        ending = writer.terminator
        async with self._kept_alive(KEEP_ALIVE_SECONDS, writer.keep_alive):
            try:
                async with contextlib.aclosing(generation.pieces()) as batches:
                    async for pieces in batches:
                        await self._write(framed([e for p in pieces for e in writer.events(p)]))
            except OutriderError as error:
                body = error_body(error, self._scope["path"])
                ending = framed(writer.failure_events(body)) + ending
        await self._send({"type": "http.response.body", "body": ending.encode()})

    async def whole(self, generation: Generation, writer: Writer) -> None:
        """After a long wait it begins with blank lines, which JSON allows."""
        try:
            async with self._kept_alive(SILENT_SECONDS, "\n"):
                replies, totals = await generation.whole()
        except OutriderError as error:
            if not self.begun:
                raise
            # Too late for a status. Left unfinished, the reply is a failure to every client.
            await self._write(_encode(error_body(error, self._scope["path"])))
            return

        def written() -> Response:
            return json_response(writer.whole(replies, totals))

        entries = sum(len(reply.logprobs) + len(reply.prompt_logprobs) for reply in replies)
        response = await asyncio.to_thread(written) if entries > _INLINE_LOGPROBS else written()
        if self.begun:
            await self._send({"type": "http.response.body", "body": response.body})
        else:
            self.begun = True
            await response(self._scope, self._receive, self._send)

    @contextlib.asynccontextmanager
    async def _kept_alive(self, first_wait: float, filler: str) -> AsyncIterator[None]:
        async def ping() -> None:
            await asyncio.sleep(first_wait)
            if not self.begun:
                await self._begin(b"application/json")
            while True:
                await self._write(filler)
                await asyncio.sleep(KEEP_ALIVE_SECONDS)

        pinging = asyncio.create_task(ping())
        try:
            yield
        finally:
            pinging.cancel()

    async def _begin(self, content_type: bytes) -> None:
        self.begun = True
        unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        headers = [(b"content-type", content_type), *unbuffered]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, text: str) -> None:
        if text:
            await self._send(
                {"type": "http.response.body", "body": text.encode(), "more_body": True}
            )
