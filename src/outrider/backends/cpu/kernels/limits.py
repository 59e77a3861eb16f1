"""Roofline kernels, which only read or only multiply. A matmul is no faster than either."""

from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import I8, I32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Int, Task
from outrider.jit.memory import CACHE_LINE
from outrider.jit.values import constant

# `multiply_only` cycles through this many vectors, which stay in the nearest cache.
MULTIPLIED_VECTORS = 64


def read_through(task: Task, *, data: Bytes, item_bytes: Int, ahead: Int, sink: Bytes) -> None:
    """Load every byte. If `ahead` is 0, prefetching is left to the processor."""
    seen = Variable(constant(0, I8, CACHE_LINE))
    start, stop = task.first * item_bytes, task.last * item_bytes
    for offset in loop(stop, start=start, step=CACHE_LINE):
        with when(ahead > 0):
            (data + offset + ahead).prefetch()
        seen.value ^= (data + offset).load(CACHE_LINE)
    sink.store(seen.value)


def multiply_only(isa: InstructionSet, dot: DotProduct, task: Task, *, data: Bytes) -> None:
    """Multiply one vector of codes by a tile's rows for each item. `data` must be all zeros."""
    words, zero = data.view(I32), constant(0, I32, isa.lanes)
    sums = [Variable(dot.start(zero)) for _ in range(isa.tile.rows)]
    for item in task.items():
        first = words + item % (MULTIPLIED_VECTORS // 2) * isa.lanes
        codes = first.load(isa.lanes).view(I8)
        for row, row_sum in enumerate(sums, start=1):
            inputs = (first + row * isa.lanes).load(isa.lanes).view(I8)
            row_sum.value = dot.add(row_sum.value, codes, inputs)
    words.store(sum((dot.finish(row_sum.value, zero) for row_sum in sums), zero))
