"""Sends replies, whole or streamed. It keeps long waits alive, and cancels on a disconnect."""

import asyncio
import contextlib
import io
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.api.errors import OutriderError
from outrider.frontend.outputs import RequestOutput
from outrider.server.dialects.base import Framing, Json, Writer
from outrider.server.dialects.generation import Generation
from outrider.server.http.errors import error_body

KEEP_ALIVE_SECONDS = 15.0
# Proxies commonly give up after a minute. Until then a whole reply can still get any status.
SILENT_SECONDS = 45.0
STALLED_READER_SECONDS = 60.0
_INLINE_LOGPROBS, _LOGPROB_BYTES = 2000, 64

Result = TypeVar("Result")
Encode = Callable[[Any], str]

# ASCII, because text from a file's name or a client need not be valid Unicode.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_encode = _ENCODER.encode


def json_response(content: Any) -> Response:
    return Response(_encode(content), media_type="application/json")


def framed(events: list[Json], framing: Framing, encode: Encode = _encode) -> str:
    if framing == "named":
        return "".join([f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events])
    if framing == "lines":
        return "".join([f"{encode(event)}\n" for event in events])
    return "".join([f"data: {encode(event)}\n\n" for event in events])


async def _written(
    generation: Generation, outputs: Sequence[RequestOutput], write: Callable[[Encode], str]
) -> str:
    """Encode a reply, and one with many logprobs on a thread, without the C encoder's GIL."""
    entries = [some for output in outputs for some in (output.logprobs, output.prompt_logprobs)]
    logprobs = sum(len(some) * (1 + len(some[0].top)) for some in entries if some)
    if logprobs <= _INLINE_LOGPROBS:
        return write(_encode)
    return await generation.frontend.executor.run(
        logprobs * _LOGPROB_BYTES, write, _encode_in_python
    )


def _encode_in_python(content: Any) -> str:
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return text.getvalue()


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


class Responder:
    """Sends one request's reply. It has `begun` once the status has been sent."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.begun = False
        self._scope, self._receive, self._send = scope, receive, send

    async def stream(self, generation: Generation, writer: Writer) -> None:
        """Send the reply as a stream of events. A late failure is the last event."""
        framing = writer.framing

        def frames(outputs: list[RequestOutput], encode: Encode) -> str:
            each = (writer.progress_events(o) if o.progress else writer.events(o) for o in outputs)
            return "".join([framed(events, framing, encode) for events in each])

        def sign_of_life() -> str:
            return framed(writer.keep_alive_events(), framing) or ": keep-alive\n\n"

        await self._begin(b"application/x-ndjson" if framing == "lines" else b"text/event-stream")
        await self._write(framed(writer.opening_events(), framing))
        ending = writer.terminator
        async with self._kept_alive(KEEP_ALIVE_SECONDS, sign_of_life):
            try:
                async with contextlib.aclosing(generation.stream()) as batches:
                    async for outputs in batches:
                        write = partial(frames, outputs)
                        await self._write(await _written(generation, outputs, write))
            except OutriderError as error:
                body = error_body(error, self._scope["path"])
                ending = framed(writer.failure_events(body), framing) + ending
        await self._write(ending, last=True)

    async def whole(self, generation: Generation, writer: Writer) -> None:
        """Send the reply as one JSON body. After a long wait, white space goes before it."""
        blank = " " if writer.framing == "lines" else "\n"  # Ollama's Go client parses each line.
        try:
            async with self._kept_alive(SILENT_SECONDS, lambda: blank):
                replies, totals = await generation.whole()
        except OutriderError as error:
            if not self.begun:
                raise
            # Too late for a status. Left unfinished, the reply is a failure to every client.
            await self._write(_encode(error_body(error, self._scope["path"])))
            return
        text = await _written(
            generation, replies, lambda encode: encode(writer.whole(replies, totals))
        )
        if not self.begun:
            await self._begin(b"application/json", (b"content-length", b"%d" % len(text)))
        await self._write(text, last=True)

    @contextlib.asynccontextmanager
    async def _kept_alive(
        self, first_wait: float, filler: Callable[[], str]
    ) -> AsyncIterator[None]:
        async def ping() -> None:
            await asyncio.sleep(first_wait)
            if not self.begun:
                await self._begin(b"application/json")
            with contextlib.suppress(ClientDisconnect):  # the reply's own writes will find that too
                while True:
                    await self._write(filler())
                    await asyncio.sleep(KEEP_ALIVE_SECONDS)

        pinging = asyncio.create_task(ping())
        try:
            yield
        finally:
            pinging.cancel()

    async def _begin(self, content_type: bytes, *more: tuple[bytes, bytes]) -> None:
        self.begun = True
        unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        headers = [(b"content-type", content_type), *unbuffered, *more]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, text: str, last: bool = False) -> None:
        """Send text. A client that stops reading counts as gone, or it would keep its slot."""
        if text or last:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": not last}
            try:
                async with asyncio.timeout(STALLED_READER_SECONDS):
                    await self._send(message)
            except TimeoutError:
                raise ClientDisconnect from None
