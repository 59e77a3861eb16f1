"""Bounds what the server holds at once, from the first byte of a request to its last."""

from collections.abc import Iterator
from contextlib import contextmanager

from outrider.server.errors import try_again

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
        if self.replies >= capacity:
            raise try_again(429, f"the queue is full, with {self.replies} replies under way")
        place = Place(self)
        try:
            place.hold_replies(1)
            yield place
        finally:
            place.hold_replies(0)
            self.bytes -= place.bytes


class Place:
    def __init__(self, admission: Admission) -> None:
        self.bytes = self._replies = 0
        self._admission = admission

    def hold_replies(self, count: int) -> None:
        self._admission.replies += count - self._replies
        self._replies = count

    def hold_more_bytes(self, count: int) -> None:
        if self._admission.bytes + count > MAX_HELD_BYTES:
            raise try_again(429, f"the queue is full, with {MAX_HELD_BYTES >> 20} MiB of bodies")
        self._admission.bytes += count
        self.bytes += count
