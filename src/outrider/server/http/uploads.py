"""Receives request bodies, so that a slow or stalled upload keeps no other request out."""

import asyncio

from fastapi import Request
from starlette.exceptions import HTTPException

MAX_BODY_BYTES = 16 << 20
MAX_UNFINISHED_BYTES = 64 << 20
SILENCE_SECONDS = 60.0


class Uploads:
    """Gives up the oldest unfinished uploads when all together take too much memory."""

    def __init__(self) -> None:
        self._unfinished: dict[asyncio.Timeout, bytearray] = {}
        self._bytes = 0

    async def receive(self, request: Request) -> bytes:
        stated = request.headers.get("content-length", "")
        _check_size(int(stated) if stated.isdecimal() else 0)
        deadline, now = asyncio.timeout(SILENCE_SECONDS), asyncio.get_running_loop().time
        body = self._unfinished[deadline] = bytearray()
        try:
            async with deadline:
                async for piece in request.stream():
                    if deadline not in self._unfinished:
                        raise TimeoutError
                    deadline.reschedule(now() + SILENCE_SECONDS)
                    body += piece
                    self._bytes += len(piece)
                    _check_size(len(body))
                    self._make_room()
            if deadline not in self._unfinished:
                raise TimeoutError
            return bytes(body)
        except TimeoutError:
            if deadline not in self._unfinished:
                raise HTTPException(429, "too many requests are uploading at once") from None
            raise HTTPException(408, "timed out waiting for the rest of the request body") from None
        finally:
            self._bytes -= len(self._unfinished.pop(deadline, b""))

    def _make_room(self) -> None:
        while self._bytes > MAX_UNFINISHED_BYTES:
            oldest = next(iter(self._unfinished))
            self._bytes -= len(self._unfinished[oldest])
            self._unfinished.pop(oldest).clear()
            if not oldest.expired():
                oldest.reschedule(0)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the request body is over {MAX_BODY_BYTES >> 20} MiB")
