"""The native half of the thread pool: replays a table of kernel calls across threads.

The leading thread posts one call at a time on a shared board. Every thread claims items from a
counter, and the call is over when its items are done, whoever did them. A worker that is asleep
or has lost its core therefore holds nobody up, unless it has claimed something.
"""

import platform
from enum import IntEnum

from outrider.jit.emitter import I8, I64
from outrider.jit.flow import Variable, call_address, loop, repeat_while, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Int, Ints, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, as_value, intrinsic, maximum, minimum, select

CALL_WORDS = 40
BOARD_WORDS = 64
_SPINS_BEFORE_YIELDING = 256
# A few milliseconds: longer than Python takes between two passes, too short to matter when idle.
_SPINS_BEFORE_PARKING = 100_000
_READ_AHEAD_BYTES, _READ_AHEAD_STEP = 128 << 10, 1024


class CallRecord(IntEnum):
    """The words of one call in a table. The call has `*COUNTER * ITEMS_PER_COUNT` items.

    `TICKS` adds up the time that it has taken in all replays, in a unit of the processor's own.
    `NEXT_STREAM` is the address of the next long run of memory that a later call will read.
    """

    FUNCTION = 0
    COUNTER = 1
    ITEMS_PER_COUNT = 2
    GRAIN = 3
    TICKS = 4
    NEXT_STREAM = 5
    NEXT_STREAM_BYTES = 6
    ARGUMENTS = 7


class Board(IntEnum):
    """The words that the threads share. Those that change apart lie on separate cache lines."""

    UNCLAIMED = 0
    CALL = 1
    ITEMS = 2
    GRAIN = 3
    DONE = 16
    REPLAYING = 32
    THREADS = 33
    YIELD_FUNCTION = 34
    NEXT_STREAM = 48
    NEXT_STREAM_BYTES = 49


def lead(isa: InstructionSet, task: Task, *, board: Ints, table: Ints, calls: Int) -> None:
    """Run the table's calls in order, and post those that are big enough to share."""
    (board + Board.REPLAYING).store_release(1)
    started = Variable(_ticks())
    for index in loop(calls):
        call = table + index * CALL_WORDS
        items = Pointer.at(call[CallRecord.COUNTER], I64)[0] * call[CallRecord.ITEMS_PER_COUNT]
        (board + Board.NEXT_STREAM_BYTES).store_release(call[CallRecord.NEXT_STREAM_BYTES])
        (board + Board.NEXT_STREAM).store_release(call[CallRecord.NEXT_STREAM])
        worth_sharing = (items > call[CallRecord.GRAIN]) & (board[Board.THREADS] > 1)
        with when(worth_sharing):
            _share(isa, board, call, items, task.thread)
        with when(worth_sharing.equals(0) & (items > 0)):
            _run(call, items * 0, items, task.thread)
        now = _ticks()
        call[CallRecord.TICKS] += now - started.value
        started.value = now
    (board + Board.REPLAYING).store_release(0)


def follow(isa: InstructionSet, task: Task, *, board: Ints) -> None:
    """Help with each posted call, and return when none has been posted for a while."""
    spins, stream, fetched = Variable(0), Variable(0), Variable(0)
    replaying = board + Board.REPLAYING
    with repeat_while(
        lambda: (spins.value < _SPINS_BEFORE_PARKING) | (replaying.load_acquire() > 0)
    ):
        with when((board + Board.UNCLAIMED).load_acquire() > 0):
            _work_off(board, task.thread)
            spins.value = 0
        _read_ahead(board, task.thread, stream, fetched)
        _wait(isa, board, spins)


def read_ticks(task: Task, *, out: Ints) -> None:
    out[0] = _ticks()


def _read_ahead(board: Pointer, thread: Value, stream: Variable, fetched: Variable) -> None:
    """Prefetch the weights that this thread will likely claim next, while small ops run.

    The address and the size may belong to different calls, which only wastes a prefetch.
    """
    upcoming = (board + Board.NEXT_STREAM).load_acquire()
    fetched.value = select(upcoming.equals(stream.value), fetched.value, 0)
    stream.value = upcoming
    share = (board + Board.NEXT_STREAM_BYTES).load_acquire() // (2 * board[Board.THREADS])
    with when(fetched.value < minimum(2 * share, _READ_AHEAD_BYTES)):
        first = Pointer.at(upcoming, I8) + thread * share + fetched.value
        for line in range(0, _READ_AHEAD_STEP, CACHE_LINE):
            (first + line).prefetch()
        fetched.value += _READ_AHEAD_STEP


def _share(isa: InstructionSet, board: Pointer, call: Pointer, items: Value, thread: Value) -> None:
    (board + Board.DONE).store_release(0)
    board[Board.CALL] = call.address
    board[Board.ITEMS] = items
    (board + Board.GRAIN).store_release(call[CallRecord.GRAIN])
    (board + Board.UNCLAIMED).store_release(items)
    _work_off(board, thread)
    spins = Variable(0)
    with repeat_while(lambda: (board + Board.DONE).load_acquire() < items):
        _wait(isa, board, spins)


def _work_off(board: Pointer, thread: Value) -> None:
    """Claim long runs first, which stream well, and short ones last, so that all end together."""
    unclaimed = board + Board.UNCLAIMED
    left = Variable(unclaimed.load_acquire())
    with repeat_while(lambda: left.value > 0):
        fair_share = left.value // (2 * board[Board.THREADS])
        count = minimum(maximum(fair_share, (board + Board.GRAIN).load_acquire()), left.value)
        with when(unclaimed.swap_if(left.value, left.value - count)):
            # Read only now: the posted call cannot change until this claim is done.
            first = board[Board.ITEMS] - left.value
            _run(Pointer.at(board[Board.CALL], I64), first, first + count, thread)
            (board + Board.DONE).add_release(count)
        left.value = unclaimed.load_acquire()


def _run(call: Pointer, first: Value, last: Value, thread: Value) -> None:
    call_address(call[CallRecord.FUNCTION], call + CallRecord.ARGUMENTS, first, last, thread)


def _wait(isa: InstructionSet, board: Pointer, spins: Variable) -> None:
    isa.pause()
    spins.value += 1
    # With more threads than cores, the thread that we wait for may need this very core.
    with when((spins.value % _SPINS_BEFORE_YIELDING).equals(0)):
        call_address(board[Board.YIELD_FUNCTION])


def _ticks() -> Value:
    """Read the cycle counter on x86 and ARM. Elsewhere that may be privileged, so return 0."""
    if platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64"):
        return intrinsic("llvm.readcyclecounter", I64)
    return as_value(0)
