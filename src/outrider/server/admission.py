"""Bounds what the server holds at once, from the first byte of a request to its last."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

MAX_HELD_BYTES = 256 << 20


class Admission:
    """Counts replies, running or waiting, and the bytes of their bodies. For the event loop alone.

    While there is any room, a request gets in with all its choices, so that none is too big ever
    to get in.
    """

    def __init__(self) -> None:
        self.replies = self.bytes = 0

    @contextmanager
    def place(self, capacity: int) -> Iterator["Place"]:
        place = Place(self, capacity)
        try:
            place.hold_replies(1)
            yield place
        finally:
            self.replies -= place.replies
            self.bytes -= place.bytes


class Place:
    """What one request holds. To ask for more than there is room for raises a 429."""

    def __init__(self, admission: Admission, capacity: int) -> None:
        self.bytes = self.replies = 0
        self._admission, self._capacity = admission, capacity

    def hold_replies(self, count: int) -> None:
        others = self._admission.replies - self.replies
        if count > self.replies and others >= self._capacity:
            raise HTTPException(429, f"the queue is full, with {others} replies under way")
        self._admission.replies, self.replies = others + count, count

    def hold_more_bytes(self, count: int) -> None:
        if self._admission.bytes + count > MAX_HELD_BYTES:
            raise HTTPException(
                429, f"the queue is full, with {MAX_HELD_BYTES >> 20} MiB of bodies"
            )
        self._admission.bytes += count
        self.bytes += count
