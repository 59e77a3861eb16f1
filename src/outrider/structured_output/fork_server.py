"""The process that starts grammar workers, and keeps their memory within a limit.

It prepares the vocabulary once, and has no threads, so that a worker is a safe and quick fork.
"""

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import psutil

from outrider.structured_output.channel import Channel
from outrider.structured_output.vocabulary import GrammarVocabulary
from outrider.structured_output.worker import GrammarWorker
from outrider.system.child import start_module

# The memory limit of all workers together. Beyond it, the largest is killed.
MAX_BYTES = 1 << 30
_SECONDS_BETWEEN_CHECKS = 0.02
# macOS can discard a socket that is in transit if its sender closes it, so there the sender waits.
AWAITS_RECEIPT = sys.platform == "darwin"
_PLAIN, _WITH_RECEIPT, _RECEIPT_SECONDS = b".", b"?", 2


class ForkServer:
    """A thread-safe handle on the fork server's process, which ends when the handle does."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._starting = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self._stop: weakref.finalize[..., ForkServer] | None = None

    def ensure_running(self) -> None:
        """Start the process if it is not running. This is too slow for the engine's thread."""
        with self._starting:
            if self._process and self._process.poll() is None:
                return
            self.close()
            control, theirs = socket.socketpair()
            with theirs:
                process = start_module(
                    __name__,
                    stdin=theirs,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # A panic in llguidance would quote a user's text.
                    start_new_session=True,  # Ctrl-C is for the server, which lets replies finish.
                )
            self._stop = weakref.finalize(self, _stop, control, process)
            control.sendall(pickle.dumps((self._vocabulary, MAX_BYTES)))
            if not control.recv(1):
                raise OSError("the fork server of grammar workers ended as it started")
            control.settimeout(_RECEIPT_SECONDS if AWAITS_RECEIPT else 0)
            self._control, self._process = control, process

    def start_worker(self) -> Channel:
        """Ask for a worker, which lives until its channel closes or it passes a limit."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                request = _WITH_RECEIPT if AWAITS_RECEIPT else _PLAIN
                socket.send_fds(self._control, [request], [theirs.fileno()])
                if AWAITS_RECEIPT:
                    self._control.recv(1)
            except OSError:
                ours.close()
                raise
        return Channel(ours)

    def close(self) -> None:
        if self._stop:
            self._stop()


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=sys.stdin.fileno())
    vocabulary, max_bytes = pickle.load(sys.stdin.buffer)
    worker = GrammarWorker(vocabulary, vocabulary.tokenizer())
    gc.freeze()  # Otherwise a worker's first collection would copy every page that holds an object.
    control.sendall(b".")
    children: set[int] = set()
    while True:
        if select.select([control], [], [], _SECONDS_BETWEEN_CHECKS if children else None)[0]:
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:  # The server has gone. This process and its workers are a group.
                os.killpg(0, signal.SIGKILL)
            if request == _WITH_RECEIPT:
                control.sendall(request)
            # If the system has no process to spare, only this caller's channel closes.
            with socket.socket(fileno=descriptors[0]) as connected, contextlib.suppress(OSError):
                children.add(_fork(worker, connected, control))
        while children and (ended := os.waitpid(-1, os.WNOHANG)[0]):
            children.remove(ended)
        inherited = _data_bytes(os.getpid())
        sizes = {child: max(_data_bytes(child) - inherited, 0) for child in children}
        if sum(sizes.values()) > max_bytes:
            os.kill(max(sizes, key=sizes.__getitem__), signal.SIGKILL)


def _fork(worker: GrammarWorker, connected: socket.socket, control: socket.socket) -> int:
    if child := os.fork():
        return child
    try:
        control.close()
        # Where memory runs out before our limit, the kernel is to end a worker, not the server.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        worker.serve(Channel(connected))
    finally:
        os._exit(0)


def _data_bytes(process_id: int) -> int:
    """Return a process's data size on Linux, and elsewhere its resident size."""
    try:
        memory = psutil.Process(process_id).memory_info()
    except psutil.Error:
        return 0
    return int(getattr(memory, "data", memory.rss))


if __name__ == "__main__":
    main()
