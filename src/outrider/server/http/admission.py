"""Bounds what the server holds at once, from the end of a request's body to that of its reply."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

MAX_HELD_BYTES = 256 << 20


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
