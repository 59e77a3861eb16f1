"""Makes each head of each row a row of its own, so that the experts' matmul serves heads too."""

from outrider.backends.cpu.kernels.row_groups import RowGroup, RowGroups
from outrider.jit.flow import loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import FloatRows, Int, Ints, Task
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, select


def split_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    rows: Ints,
    heads: Int,
    size: Int,
    slots: Ints,
    out: FloatRows,
) -> None:
    """Make one head of all rows a row group of `slots` for each item."""
    height, row_groups = rows[0], RowGroups(slots)
    for head in task.items():
        with when(head.equals(0)):  # A matmul takes no empty groups.
            row_groups.set_counts(heads * height, select(height > 0, heads, 0))
        row_groups[head] = RowGroup(head * height, height, head)
        for row in loop(height):
            row_groups.assign(head * height + row, head)
            _copy(isa, x[row] + head * size, size, out[head * height + row])


def join_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    rows: Ints,
    heads: Int,
    size: Int,
    out: FloatRows,
) -> None:
    """Put one head of one row back in its row for each item."""
    for item in task.items():
        row, head = item // heads, item % heads
        _copy(isa, x[head * rows[0] + row], size, out[row] + head * size)


def _copy(isa: InstructionSet, source: Pointer, size: Value, target: Pointer) -> None:
    for feature in loop(size, step=isa.lanes):
        (target + feature).store_first(size - feature, (source + feature).load(isa.lanes))
