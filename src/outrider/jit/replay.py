"""The native half of the thread pool: replays a table of kernel calls across threads.

The leading thread posts one call at a time on a board. The call's items are cut into one *share*
for each thread, so a thread reads the same weights in every pass, front to back. A thread that has
finished its share steals from the next ones. The call is over when its items are done, whoever did
them, so a worker that is asleep or has lost its core holds nobody up unless it has claimed some.

Items are numbered on from one call to the next. So no counter is ever reset, and a thread that
wakes up with an old call in hand finds all of its items taken.
"""

from dataclasses import dataclass
from enum import IntEnum

from outrider.jit.emitter import I8, I64
from outrider.jit.flow import Variable, call_address, loop, repeat_while, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Int, Ints, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, maximum, minimum, select

CALL_WORDS = 40
# Words that different threads write lie this far apart. Apple's cache lines have 128 bytes, and
# Intel fetches its own in pairs.
_APART = 16
_SPINS_BEFORE_YIELDING = 256
# A few milliseconds: longer than Python takes between two passes, too short to matter when idle.
_SPINS_BEFORE_PARKING = 100_000
_READ_AHEAD_BYTES, _READ_AHEAD_STEP = 128 << 10, 1024
# A worker stops stealing after this many empty shares in a row. If each looked at every share,
# the looks would grow with the square of the threads.
_EMPTY_SHARES = 2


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
    """The words that only the leader writes. The posted call has the items from START to STOP.

    After them, each thread has a cursor in its share, and a count of the items that it has done.
    """

    START = 0
    STOP = 1
    CALL = 2
    GRAIN = 3
    NEXT_STREAM = 4
    NEXT_STREAM_BYTES = 5
    REPLAYING = _APART
    THREADS = _APART + 1
    YIELD_FUNCTION = _APART + 2


def board_words(threads: int) -> int:
    return 2 * _APART * (threads + 1)


def _cursor(board: Pointer, thread: Value) -> Pointer:
    return board + 2 * _APART * (thread + 1)


def _done(board: Pointer, thread: Value) -> Pointer:
    return _cursor(board, thread) + _APART


@dataclass(frozen=True)
class _Posted:
    """One thread's view of the posted call."""

    board: Pointer
    start: Value
    stop: Value
    grain: Value
    shares: Value

    @classmethod
    def read(cls, board: Pointer, stop: Value) -> "_Posted":
        """Read the words in the reverse of their posting, so that a mix of two calls is empty."""
        grain = (board + Board.GRAIN).load_acquire()
        start = minimum((board + Board.START).load_acquire(), stop)
        shares = minimum((stop - start + grain - 1) // grain, board[Board.THREADS])
        return cls(board, start, stop, grain, shares)

    def work_off(self, share: Value, thread: Value) -> Value:
        """Run what is left of a share, and say whether there was any.

        Each claim is half of the rest, so claims are few, and the last are short enough to steal.
        """
        size, cursor = self.stop - self.start, _cursor(self.board, share)
        begin, end = (self.start + size * edge // self.shares for edge in (share, share + 1))
        seen, found = Variable(cursor.load_acquire()), Variable(0)
        with repeat_while(lambda: seen.value < end):
            first = maximum(seen.value, begin)
            last = minimum(first + maximum((end - first) // 2, self.grain), end)
            with when(cursor.swap_if(seen.value, last)):
                # Read only now: the posted call cannot change until this claim is done.
                call = Pointer.at(self.board[Board.CALL], I64)
                _run(call, first - self.start, last - self.start, thread)
                done = _done(self.board, thread)
                done.store_release(done[0] + (last - first))
                found.value = 1
            seen.value = cursor.load_acquire()
        return found.value > 0


def lead(isa: InstructionSet, task: Task, *, board: Ints, table: Ints, calls: Int) -> None:
    """Run the table's calls in order, and post those that are big enough to share."""
    (board + Board.REPLAYING).store_release(1)
    started = Variable(isa.ticks())
    for index in loop(calls):
        call = table + index * CALL_WORDS
        items = Pointer.at(call[CallRecord.COUNTER], I64)[0] * call[CallRecord.ITEMS_PER_COUNT]
        worth_sharing = (items > call[CallRecord.GRAIN]) & (board[Board.THREADS] > 1)
        with when(worth_sharing):
            _share(isa, board, call, items, task.thread)
        with when(worth_sharing.equals(0) & (items > 0)):
            _run(call, items * 0, items, task.thread)
        now = isa.ticks()
        call[CallRecord.TICKS] += now - started.value
        started.value = now
    (board + Board.REPLAYING).store_release(0)


def follow(isa: InstructionSet, task: Task, *, board: Ints) -> None:
    """Help with each posted call, and return when none has been posted for a while."""
    spins, helped, stream, fetched = (Variable(0) for _ in range(4))
    replaying = board + Board.REPLAYING
    with repeat_while(
        lambda: (spins.value < _SPINS_BEFORE_PARKING) | (replaying.load_acquire() > 0)
    ):
        stop = (board + Board.STOP).load_acquire()
        with when(stop > helped.value):
            _help(_Posted.read(board, stop), task.thread)
            helped.value, spins.value = stop, 0
        _read_ahead(board, task.thread, stream, fetched)
        _wait(isa, board, spins)


def read_ticks(isa: InstructionSet, task: Task, *, out: Ints) -> None:
    out[0] = isa.ticks()


def _help(posted: _Posted, thread: Value) -> None:
    share, empty = Variable(thread), Variable(0)
    with repeat_while(lambda: (thread < posted.shares) & (empty.value < _EMPTY_SHARES)):
        empty.value = select(posted.work_off(share.value, thread), 0, empty.value + 1)
        share.value = (share.value + 1) % posted.shares


def _share(isa: InstructionSet, board: Pointer, call: Pointer, items: Value, thread: Value) -> None:
    """Post a call, and see it through. The leader visits every share, so that none is left over."""
    start = board[Board.STOP]
    (board + Board.START).store_release(start)
    board[Board.CALL] = call.address
    for word in "GRAIN", "NEXT_STREAM", "NEXT_STREAM_BYTES":
        (board + Board[word]).store_release(call[CallRecord[word]])
    (board + Board.STOP).store_release(stop := start + items)

    posted = _Posted.read(board, stop)
    for share in loop(posted.shares):
        posted.work_off(share, thread)
    for line in loop(isa.tile.prefetch_bytes, step=CACHE_LINE):  # It has small ops to run first.
        (Pointer.at(call[CallRecord.NEXT_STREAM], I8) + line).prefetch()
    spins = Variable(0)
    with repeat_while(lambda: _total_done(board) < stop):
        _wait(isa, board, spins)


def _total_done(board: Pointer) -> Value:
    total = Variable(0)
    for thread in loop(board[Board.THREADS]):
        total.value += _done(board, thread).load_acquire()
    return total.value


def _read_ahead(board: Pointer, thread: Value, stream: Variable, fetched: Variable) -> None:
    """Prefetch the start of this thread's share of the next weights, while small ops run.

    The address and the size may belong to different calls, which only wastes a prefetch.
    """
    upcoming = (board + Board.NEXT_STREAM).load_acquire()
    fetched.value = select(upcoming.equals(stream.value), fetched.value, 0)
    stream.value = upcoming
    share = (board + Board.NEXT_STREAM_BYTES).load_acquire() // board[Board.THREADS]
    with when(fetched.value < minimum(share, _READ_AHEAD_BYTES)):
        first = Pointer.at(upcoming, I8) + thread * share + fetched.value
        for line in range(0, _READ_AHEAD_STEP, CACHE_LINE):
            (first + line).prefetch()
        fetched.value += _READ_AHEAD_STEP


def _run(call: Pointer, first: Value, last: Value, thread: Value) -> None:
    call_address(call[CallRecord.FUNCTION], call + CallRecord.ARGUMENTS, first, last, thread)


def _wait(isa: InstructionSet, board: Pointer, spins: Variable) -> None:
    isa.pause()
    spins.value += 1
    # With more threads than cores, the thread that we wait for may need this very core.
    with when((spins.value % _SPINS_BEFORE_YIELDING).equals(0)):
        call_address(board[Board.YIELD_FUNCTION])
