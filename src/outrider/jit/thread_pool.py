"""The Python half of the thread pool: builds tables of calls, and wakes and parks the workers."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from outrider.api.errors import ConfigError, starting_threads
from outrider.jit import replay
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Argument, Kernel
from outrider.jit.replay import CALL_WORDS, Board, CallRecord, board_words
from outrider.system.arrays import ByteArray, reserve
from outrider.system.topology import NumaNode, move_to_node

Counter = NDArray[np.int64]
Ticks = NDArray[np.int64]

ONCE: Counter = np.ones(1, np.int64)
_SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def pool_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    """Return the kernels that a library needs for a thread pool to run on it."""
    return {
        "lead": Kernel(partial(replay.lead, isa)),
        "follow": Kernel(partial(replay.follow, isa)),
        "read_ticks": Kernel(partial(replay.read_ticks, isa)),
    }


@dataclass(frozen=True)
class Work:
    """A call's `counter[0] * per_count` items, which threads claim at least `grain` at a time.

    The counter is read at each replay, so one table serves batches of every size.
    If the items read a `stream` of memory in order, idle threads fetch some of it beforehand.
    """

    counter: Counter
    per_count: int = 1
    grain: int = 1
    stream: ByteArray | None = None


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    work: Work
    arguments: Mapping[str, Argument]


class Table:
    """A list of kernel calls, encoded once for a pool to replay, much like a CUDA graph."""

    def __init__(self, pool: "ThreadPool", calls: Sequence[KernelCall]) -> None:
        library, self._board = pool.library, pool.board
        self.calls = calls  # keeps alive the arrays whose addresses the words hold
        self.kernels = [call.kernel for call in calls]
        self.words = np.zeros((len(calls), CALL_WORDS), np.int64)
        next_stream = [0, 0]
        for row, call in zip(self.words[::-1], reversed(calls), strict=True):
            work, holder = call.work, library.holder_of(call.kernel)
            words = [holder.addresses[call.kernel], work.counter.ctypes.data]
            words += [work.per_count, max(work.grain, 1), 0, *next_stream]
            words += holder.kernels[call.kernel].encode(call.arguments)
            row[: len(words)] = words
            if work.stream is not None:
                next_stream = [work.stream.ctypes.data, work.stream.size]
        self.lead = library.bind("lead", board=self._board, table=self.words, calls=len(calls))

    def ticks(self) -> Ticks:
        """Return each call's time in all replays so far: see `ThreadPool.seconds_per_tick`."""
        return self.words[:, CallRecord.TICKS].copy()


class ThreadPool:
    """A pool of `threads - 1` workers, which the thread that calls `replay` joins.

    Given several NUMA `nodes`, it gives each a run of threads, in proportion to the node's CPUs.
    The workers stay in their nodes. The caller's thread is not ours to pin, and counts as in the
    first, where the workers leave it a core.
    """

    def __init__(self, library: Library, threads: int, nodes: Sequence[NumaNode] = ()) -> None:
        self.library = library
        self.threads = threads
        self.board = np.frombuffer(reserve(8 * board_words(threads)), np.int64)
        self.board[Board.THREADS] = threads
        self.board[Board.YIELD_FUNCTION] = _SCHED_YIELD
        seats = [node for node in nodes for _ in node.cpus] if len(nodes) > 1 else []
        self._homes = [seats[thread * len(seats) // threads] for thread in range(threads) if seats]
        self._one_leader = threading.Lock()
        self._closed = False
        self._wake_events = [threading.Event() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(target=self._work, args=pair, name="outrider-worker", daemon=True)
            for pair in enumerate(self._wake_events, start=1)
        ]
        try:
            with starting_threads():
                for worker in self._workers:
                    worker.start()
        except ConfigError:
            self.close()
            raise

    def replay(self, table: Table) -> None:
        with self._one_leader:
            for wake in self._wake_events:
                if not wake.is_set():
                    wake.set()
            table.lead()

    def place(self, stream: ByteArray) -> None:
        """Move each thread's share of a stream to that thread's NUMA node, where Linux allows."""
        for node, run in groupby(range(len(self._homes)), self._homes.__getitem__):
            threads = list(run)
            start, stop = (len(stream) * at // self.threads for at in (threads[0], threads[-1] + 1))
            move_to_node(stream[start:stop], node.number)

    def seconds_per_tick(self) -> float:
        """Time the cycle counter for a few hundredths of a second. Return 0 if there is none."""

        def both_clocks() -> tuple[float, float, int]:
            """Put the reading's own duration first, so that `min` finds the least disturbed."""
            ticks, before = np.zeros(1, np.int64), time.perf_counter()
            self.library.call("read_ticks", out=ticks)
            return time.perf_counter() - before, before, int(ticks[0])

        _, start, first = min(both_clocks() for _ in range(9))
        time.sleep(0.03)
        _, stop, last = min(both_clocks() for _ in range(9))
        return (stop - start) / (last - first) if last > first else 0.0

    def close(self) -> None:
        self._closed = True
        for wake, worker in zip(self._wake_events, self._workers, strict=True):
            if worker.is_alive() and worker is not threading.current_thread():
                wake.set()
                worker.join()

    def _work(self, thread: int, wake: threading.Event) -> None:
        if sys.platform == "linux" and self._homes:
            with contextlib.suppress(OSError):  # A sandbox may forbid it.
                os.sched_setaffinity(0, self._homes[thread].cpus)
        while not self._closed:
            wake.wait()
            wake.clear()
            self.library.call("follow", thread=thread, board=self.board)
