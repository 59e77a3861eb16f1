"""The native half of the thread pool: replays a table of kernel calls across threads.

The leading thread posts one call at a time on a shared board. Every thread claims items from a
counter, and the call is over when its items are done, whoever did them. A worker that is asleep
or has lost its core therefore holds nobody up, unless it has claimed something.
"""

from enum import IntEnum

from outrider.jit.emitter import I64
from outrider.jit.flow import Variable, call_address, loop, repeat_while, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Int, Ints, Task
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, maximum, minimum

CALL_WORDS = 24
BOARD_WORDS = 64
_SPINS_BEFORE_YIELDING = 256
# A few milliseconds: longer than Python takes between two passes, too short to matter when idle.
_SPINS_BEFORE_PARKING = 100_000


class Call(IntEnum):
    """The words of a table's row. The call has `*COUNTER * ITEMS_PER_COUNT` items."""

    FUNCTION = 0
    COUNTER = 1
    ITEMS_PER_COUNT = 2
    GRAIN = 3
    ARGUMENTS = 4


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


def lead(isa: InstructionSet, task: Task, *, board: Ints, table: Ints, calls: Int) -> None:
    (board + Board.REPLAYING).store_release(1)
    for index in loop(calls):
        call = table + index * CALL_WORDS
        items = Pointer.at(call[Call.COUNTER], I64)[0] * call[Call.ITEMS_PER_COUNT]
        worth_sharing = (items > call[Call.GRAIN]) & (board[Board.THREADS] > 1)
        with when(worth_sharing):
            _share(isa, board, call, items, task.thread)
        with when(worth_sharing.equals(0) & (items > 0)):
            _run(call, items * 0, items, task.thread)
    (board + Board.REPLAYING).store_release(0)


def follow(isa: InstructionSet, task: Task, *, board: Ints) -> None:
    """Help with whatever is posted, and return once nothing has been for a while."""
    spins = Variable(0)
    replaying = board + Board.REPLAYING
    with repeat_while(
        lambda: (spins.value < _SPINS_BEFORE_PARKING) | (replaying.load_acquire() > 0)
    ):
        with when((board + Board.UNCLAIMED).load_acquire() > 0):
            _work_off(board, task.thread)
            spins.value = 0
        _wait(isa, board, spins)


def _share(isa: InstructionSet, board: Pointer, call: Pointer, items: Value, thread: Value) -> None:
    (board + Board.DONE).store_release(0)
    board[Board.CALL] = call.address
    board[Board.ITEMS] = items
    (board + Board.GRAIN).store_release(call[Call.GRAIN])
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
    call_address(call[Call.FUNCTION], call + Call.ARGUMENTS, first, last, thread)


def _wait(isa: InstructionSet, board: Pointer, spins: Variable) -> None:
    isa.pause()
    spins.value += 1
    # With more threads than cores, the thread that we wait for may need this very core.
    with when((spins.value % _SPINS_BEFORE_YIELDING).equals(0)):
        call_address(board[Board.YIELD_FUNCTION])
