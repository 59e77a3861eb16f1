"""Records kernel calls, and then gives their buffers memory, shared where lifetimes allow."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from outrider.backends.cpu.kernels.activations import Layout, PlainRows
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import KernelCall, Work
from outrider.system.arrays import FloatArray, lazy_floats, round_up
from outrider.weights.blocks import BLOCK

PLAIN = PlainRows()


@dataclass(frozen=True, eq=False)
class Buffer:
    """Buffers of one role and shape are written in the same places, so they may share memory.

    Their padding starts as zero, and stays zero.
    """

    role: str
    shape: tuple[int, int]


@dataclass(frozen=True)
class Rows:
    """A tensor: `width` features from column `offset` of a buffer, then zeros to a whole block."""

    buffer: Buffer
    row_set: RowSet
    width: int
    offset: int = 0

    @classmethod
    def new(cls, op: str, row_set: RowSet, width: int, layout: Layout = PLAIN) -> "Rows":
        stride = layout.row_floats(round_up(width, BLOCK))
        buffer = Buffer(f"{op} {width} {layout.name}", (row_set.capacity, stride))
        return cls(buffer, row_set, width)


Arguments = Mapping[str, Argument | Rows]


class Tape:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._calls: list[tuple[str, Work, Arguments]] = []
        self._scratches: dict[int, FloatArray] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def record(self, kernel: str, work: Work, /, **arguments: Argument | Rows) -> None:
        self._calls.append((kernel, work, arguments))

    def scratch(self, floats: int) -> FloatArray:
        """Return scratch memory with a row of at least `floats` for each thread."""
        if floats not in self._scratches:
            self._scratches[floats] = lazy_floats(self._threads, PLAIN.row_floats(floats))
        return self._scratches[floats]

    def finish(self, result: Rows) -> tuple[list[KernelCall], FloatArray]:
        """Return the calls with their memory, and the array in which a replay leaves `result`."""
        uses = [
            [value.buffer for value in arguments.values() if isinstance(value, Rows)]
            for _, _, arguments in self._calls
        ]
        memory = _assign_memory([*uses, [result.buffer]])

        def bound(value: Argument | Rows) -> Argument:
            return memory[value.buffer][:, value.offset :] if isinstance(value, Rows) else value

        calls = [
            KernelCall(kernel, work, {name: bound(value) for name, value in arguments.items()})
            for kernel, work, arguments in self._calls
        ]
        return calls, memory[result.buffer][:, result.offset : result.offset + result.width]


def _assign_memory(uses: Sequence[Iterable[Buffer]]) -> dict[Buffer, FloatArray]:
    """Allocate the buffers that each call `uses`, and reuse the memory of those that are done."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    spare: defaultdict[object, list[FloatArray]] = defaultdict(list)
    memory: dict[Buffer, FloatArray] = {}
    for index, buffers in enumerate(uses):
        touched = dict.fromkeys(buffers)
        for buffer in touched:
            if buffer not in memory:
                reusable = spare[buffer.role, buffer.shape]
                memory[buffer] = reusable.pop() if reusable else lazy_floats(*buffer.shape)
        for buffer in touched:
            if last_use[buffer] == index:
                spare[buffer.role, buffer.shape].append(memory[buffer])
    return memory
