"""Carries messages between two of our own processes, without blocking past a deadline."""

import contextlib
import math
import pickle
import select
import socket
import struct
import time
from typing import Any

_LENGTH = struct.Struct("I")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # Some Pythons for macOS lack it.


class Channel:
    """A pickling socket on which, unlike `multiprocessing`'s, a stalled peer blocks nobody."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._poll = select.poll()

    def send(self, message: object) -> None:
        """Send without blocking. What the socket cannot take yet is sent during `receive`."""
        data = pickle.dumps(message)
        self._outgoing += _LENGTH.pack(len(data)) + data
        self._flush()

    def receive(self, deadline: float = math.inf) -> Any:
        """Return the next message. `deadline` is a time of `time.monotonic`.

        Raises:
            TimeoutError: It has not arrived yet. A later call can still receive it.
            EOFError: The other process has gone.
        """
        while len(self._incoming) < (end := self._end_of_message()):
            self._flush()
            self._poll.register(self.socket, select.POLLIN | select.POLLOUT * bool(self._outgoing))
            left = max(deadline - time.monotonic(), 0)
            if not self._poll.poll(None if left == math.inf else 1000 * left):
                raise TimeoutError
            try:
                data = self.socket.recv(1 << 16)
            except BlockingIOError:
                continue
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._incoming += data
        message = pickle.loads(self._incoming[_LENGTH.size : end])
        del self._incoming[:end]
        return message

    def hung_up(self) -> bool:
        self._poll.register(self.socket, select.POLLHUP)
        return bool(self._poll.poll(0))

    def _end_of_message(self) -> int:
        known = len(self._incoming) >= _LENGTH.size
        return _LENGTH.size + (int(_LENGTH.unpack_from(self._incoming)[0]) if known else 0)

    def _flush(self) -> None:
        """Send what the socket takes. A lost peer is left for `receive` to report."""
        if self._outgoing:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                del self._outgoing[: self.socket.send(self._outgoing, _NO_SIGNAL)]
