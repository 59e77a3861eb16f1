"""A short causal convolution over the rows of a segment, whose weights each row adjusts."""

from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS, SEGMENT_FIRST
from outrider.jit.emitter import F32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import FloatRows, Floats, Int, Ints, Task
from outrider.jit.values import constant, minimum


def convolve(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    size: Int,
    base: Floats,
    deltas: FloatRows,
    length: Int,
    group_size: Int,
    row_table: Ints,
    out: FloatRows,
) -> None:
    """Convolve one row for each item. `base` must be followed by a vector of padding."""
    groups = size // group_size
    for row in task.items():
        words = row_table + row * ROW_WORDS
        reach = minimum(words[POSITION] - words[SEGMENT_FIRST] + 1, length)
        for group in loop(groups):
            stop = (group + 1) * group_size
            for feature in loop(stop, start=group * group_size, step=isa.lanes):
                total = Variable(constant(0, F32, isa.lanes))
                for back in loop(reach):
                    delta = deltas.base[row * deltas.stride + back * groups + group]
                    weights = (base + back * size + feature).load(isa.lanes) + delta
                    total.value += weights * (x[row - back] + feature).load(isa.lanes)
                (out[row] + feature).store_first(stop - feature, total.value)
