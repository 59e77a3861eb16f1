"""Lets several models use one set of cores, or one GPU, one at a time."""

import threading
import time
from collections import deque

# A small model may run this long at a stretch, so that a large one's steps do not set its pace.
_SLICE_SECONDS = 0.03


class Turns:
    """A lock that is granted in order of arrival.

    A model times its passes only while it holds the turn, so it never learns another's work as its
    own cost.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue = deque[object]()
        self._taken_at = 0.0

    @property
    def is_over(self) -> bool:
        """Tell the holder whether it has had its slice while another waits."""
        return len(self._queue) > 1 and time.monotonic() - self._taken_at > _SLICE_SECONDS

    def __enter__(self) -> None:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                self._changed.wait_for(lambda: self._queue[0] is ticket)
            except BaseException:  # Ctrl-C must not leave the others waiting behind this ticket.
                self._queue.remove(ticket)
                self._changed.notify_all()
                raise
            self._taken_at = time.monotonic()

    def __exit__(self, *_error: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()
