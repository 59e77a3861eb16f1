"""Bounds what the server holds at once: unfinished uploads, request bodies and replies."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.exceptions import HTTPException

MAX_HELD_BYTES = 256 << 20
MAX_BODY_BYTES = 16 << 20
MAX_UNFINISHED_BYTES = 64 << 20
SILENCE_SECONDS = 60.0


class Admission:
    """Counts replies, running or waiting, and their bodies' bytes. Only the event loop uses it.

    While there is any room, a request gets in with all its choices, so that none is too big ever
    to get in. Once there is none, it still gets in with no more than an even share, so that a few
    large requests cannot lock out the others.

    Attributes:
        requests: The requests under way, including those whose bodies are still coming.
        holders: The requests among those that hold at least one reply.
    """

    def __init__(self) -> None:
        self.requests = self.holders = self.replies = self.bytes = 0

    @contextmanager
    def slot(self, capacity: int) -> Iterator["AdmissionSlot"]:
        slot = AdmissionSlot(self, capacity)
        slot.require_room(1)
        self.requests += 1
        try:
            yield slot
        finally:
            self.requests -= 1
            self.holders -= bool(slot.replies)
            self.replies -= slot.replies
            self.bytes -= slot.bytes


class AdmissionSlot:
    """Holds one request's share of the queue. Asking for more than there is room for is a 429."""

    def __init__(self, admission: Admission, capacity: int) -> None:
        self.bytes = self.replies = 0
        self._admission, self._capacity = admission, capacity

    def require_room(self, replies: int) -> None:
        others = self._admission.replies - self.replies
        sharers = self._admission.holders + (not self.replies)
        if others >= self._capacity and replies * sharers > self._capacity:
            raise HTTPException(429, f"the queue is full, with {others} replies running or waiting")

    def hold_replies(self, count: int) -> None:
        if count > self.replies:
            self.require_room(count)
            self._admission.holders += not self.replies
            self._admission.replies += count - self.replies
            self.replies = count

    def hold_body(self, size: int) -> None:
        total = self._admission.bytes - self.bytes + size
        if total > MAX_HELD_BYTES and size * self._capacity > MAX_HELD_BYTES:
            message = f"the queue is full, with {MAX_HELD_BYTES >> 20} MiB of request bodies"
            raise HTTPException(429, message)
        self.hold_replies(1)
        self._admission.bytes, self.bytes = total, size


class Uploads:
    """Receives bodies, and gives up the oldest when the unfinished take too much memory.

    A slow or stalled upload thus keeps no other request out.
    """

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
