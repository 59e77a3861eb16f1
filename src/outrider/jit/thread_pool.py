"""The Python half of the thread pool: builds tables of calls, and wakes and parks the workers."""

import ctypes
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outrider.core.arrays import reserve
from outrider.core.errors import ConfigError, starting_threads
from outrider.jit import replay
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Argument, Kernel
from outrider.jit.replay import BOARD_WORDS, CALL_WORDS, Board

Counter = NDArray[np.int64]

ONCE: Counter = np.ones(1, np.int64)


def pool_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    """What a library must hold for a pool to run on it."""
    return {
        "lead": Kernel(partial(replay.lead, isa)),
        "follow": Kernel(partial(replay.follow, isa)),
    }


@dataclass(frozen=True)
class Work:
    """How a call splits: `counter[0] * per_count` items, claimed at least `grain` at a time.

    The counter is read at each replay, so one table serves batches of every size.
    """

    counter: Counter
    per_count: int = 1
    grain: int = 1


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    work: Work
    arguments: Mapping[str, Argument]


class Table:
    """Kernel calls, encoded once."""

    def __init__(self, library: Library, calls: Sequence[KernelCall]) -> None:
        self._calls = calls  # keeps alive the arrays whose addresses the words hold
        self.words = np.zeros((len(calls), CALL_WORDS), np.int64)
        for row, call in zip(self.words, calls, strict=True):
            work = call.work
            words = [library.addresses[call.kernel], work.counter.ctypes.data]
            words += [work.per_count, max(work.grain, 1)]
            words += library.kernels[call.kernel].encode(call.arguments)
            row[: len(words)] = words


class ThreadPool:
    """`threads - 1` workers, joined by whichever thread calls `replay`."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.threads = threads
        self._board = np.frombuffer(reserve(8 * BOARD_WORDS), np.int64)
        self._board[Board.THREADS] = threads
        self._board[Board.YIELD_FUNCTION] = _yield_function()
        self._one_leader = threading.Lock()
        self._closed = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(target=self._work, args=pair, name="outrider-worker", daemon=True)
            for pair in enumerate(self._alarms, start=1)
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
            for alarm in self._alarms:
                alarm.set()
            self.library.call("lead", board=self._board, table=table.words, calls=len(table.words))

    def close(self) -> None:
        self._closed = True
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            if worker.is_alive() and worker is not threading.current_thread():
                alarm.set()
                worker.join()

    def _work(self, thread: int, alarm: threading.Event) -> None:
        while not self._closed:
            alarm.wait()
            alarm.clear()
            self.library.call("follow", thread=thread, board=self._board)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
