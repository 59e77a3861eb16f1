"""The sockets between the leader and its followers, which carry commands as lines of JSON.

Collectives cannot do this job: one that waits for an idle leader times out, and one that fails
does not say which rank is at fault.
"""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from outrider.api.errors import EngineError, OutriderError, first_line, printable

Message = dict[str, Any]

# A rank has hung if it misses its heartbeats for this long, or if a step stands still.
SILENT_SECONDS, STALLED_SECONDS = 30, 60
HEARTBEAT_SECONDS = 1
# A collective fails on every rank when one dies. This is the time to hear which one it was.
_BLAME_SECONDS = 2
LONGEST_MESSAGE = 1 << 28


@dataclass
class _Peer:
    connection: socket.socket
    heard: float = field(default_factory=time.monotonic)
    inbox: SimpleQueue[Message | None] = field(default_factory=SimpleQueue)
    sending: threading.Lock = field(default_factory=threading.Lock)

    def offer(self, data: bytes, patience: float = 0) -> None:
        """Send what need not arrive, without waiting for a peer that has stopped reading."""
        if self.sending.acquire(timeout=patience):
            with contextlib.suppress(OSError):
                self.connection.send(data, socket.MSG_DONTWAIT)
            self.sending.release()


class Links:
    """One rank's links: the leader's to every follower, or a follower's to the leader.

    The first failure on any rank ends them all, and becomes the `failure` of each.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.peers: dict[int, _Peer] = {}
        self.ended = threading.Event()
        self.failure: str | None = None
        self.last_progress: float | None = None  # It is None between steps.
        self._listeners: list[Callable[[str], None]] = []
        self._ending = threading.RLock()
        threading.Thread(target=self._watch, name="outrider-heartbeat", daemon=True).start()

    def add(self, rank: int, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._ending:
            self.peers = self.peers | {rank: _Peer(connection)}  # other threads walk the old one
            threading.Thread(target=self._read, args=[rank], daemon=True).start()
        self.check()

    def on_failure(self, listener: Callable[[str], None]) -> None:
        """Have `listener` called with the failure, from any thread, or now if there is one."""
        with self._ending:
            self._listeners.append(listener)
            if self.failure:
                listener(self.failure)

    def check(self) -> None:
        if self.ended.is_set():
            raise EngineError(self.failure or "the ranks have been shut down")

    def send(self, message: Message) -> None:
        self.check()
        line = encode(message)
        for peer in self.peers.values():
            with peer.sending:
                peer.connection.sendall(line)

    def receive(self) -> dict[int, Message]:
        """Wait for the next message of every peer."""
        messages = {}
        for rank, peer in sorted(self.peers.items()):
            self.check()
            messages[rank] = peer.inbox.get() or {}
        self.check()
        return messages

    def exchange(self, what: str, value: Any = None) -> dict[int, Any]:
        """Wait until every rank has come here, and return the values of this rank's peers."""
        if self.rank:
            self.send({what: value})
        messages = self.receive()
        if strays := [rank for rank, message in messages.items() if what not in message]:
            raise EngineError(f"rank {strays[0]} is out of step; try --enforce-eager")
        if not self.rank:
            self.send({what: value})
        return {rank: message[what] for rank, message in messages.items()}

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """End the group on any error, since its ranks are then no longer in step."""
        try:
            yield
        except Exception as error:
            is_explained = isinstance(error, OutriderError)
            self.ended.wait(0 if is_explained else _BLAME_SECONDS)
            if self.end(f"rank {self.rank} failed: {first_line(error)}") and is_explained:
                raise
            raise EngineError(self.failure or first_line(error)) from error

    def end(self, failure: str | None = None) -> bool:
        """Tell the peers and close the links. Return False if they had ended already."""
        with self._ending:
            if self.ended.is_set():
                return False
            self.failure = failure
            self.ended.set()
            for peer in self.peers.values():
                peer.offer(encode({"end": failure}), HEARTBEAT_SECONDS)
                peer.inbox.put(None)
                with contextlib.suppress(OSError):
                    peer.connection.shutdown(socket.SHUT_RDWR)
            for listener in self._listeners:
                if failure:
                    listener(failure)
            return True

    def _read(self, rank: int) -> None:
        peer = self.peers[rank]
        with peer.connection, peer.connection.makefile("rb") as lines:
            with contextlib.suppress(OSError, ValueError):
                while line := lines.readline(LONGEST_MESSAGE):
                    peer.heard = time.monotonic()
                    if "end" in (message := json.loads(line)):
                        self.end(message["end"] and printable(message["end"]))
                    elif message:
                        peer.inbox.put(message)
            self.end(f"rank {rank} has died, or its link has broken")

    def _watch(self) -> None:
        while not self.ended.wait(HEARTBEAT_SECONDS):
            now, progress = time.monotonic(), self.last_progress
            for rank, peer in self.peers.items():
                peer.offer(encode({}))
                if now - peer.heard > SILENT_SECONDS:
                    self.end(f"rank {rank} has not answered for {SILENT_SECONDS} s")
            if progress is not None and now - progress > STALLED_SECONDS:
                self.end(f"a rank hangs: a step has stood still for {STALLED_SECONDS} s")


def encode(message: Message) -> bytes:
    # NumPy's integers are the only values that JSON lacks.
    return json.dumps(message, separators=(",", ":"), default=int).encode() + b"\n"
