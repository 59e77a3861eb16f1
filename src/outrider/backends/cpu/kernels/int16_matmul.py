"""An encoder's matmul, in 16-bit integers: as fast as in bytes, and as precise as in half floats.

Each row of weights and of activations has one scale, which keeps its length under 2**15.5. By the
Cauchy-Schwarz inequality, a whole dot product then fits 32 bits. It is exact, so a row's result is
the same in any tile.
"""

from functools import partial

from outrider.backends.cpu.formats import INT16_MAX, INT16_ROUNDING, INT16_ROW_LENGTH, Int16Format
from outrider.backends.cpu.kernels.small_ops import FUNCTIONS
from outrider.jit.emitter import F32, I16, I32
from outrider.jit.flow import Variable, loop, out_of_line, specialized, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import nearest_integer, sigmoid
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value, constant, maximum, minimum, sqrt
from outrider.models.specs import Activation
from outrider.weights.blocks import BLOCK

# The rows that pass over each pair of panels. Their activations stay in the L2 cache.
BLOCK_ROWS = 48
_PAIRS_PER_STEP = 4
_SMALLEST_SCALE = 1e-18


def row_floats(width: int) -> int:
    """Return the size of a rounded row, in floats: its integers, and then its scale."""
    return width // 2 + 1


def round_rows(
    isa: InstructionSet,
    function: Activation | None,
    task: Task,
    *,
    x: FloatRows,
    width: Int,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Round one row for each item, after a `function` that is zero at zero, if there is one."""
    for row in task.items():
        floats = scratch[task.thread] if function else x[row]
        squares, peak = (Variable(constant(0, F32, 2 * isa.lanes)) for _ in range(2))
        if function:
            argument, result = FUNCTIONS[function]
            for feature in loop(width, step=BLOCK):
                values = (x[row] + feature).load(BLOCK)
                (floats + feature).store(result(isa, values, sigmoid(isa, argument(isa, values))))
        for feature in loop(width, step=2 * isa.lanes):
            values = (floats + feature).load(2 * isa.lanes)
            squares.value = isa.multiply_add(values, values, squares.value)
            peak.value = maximum(abs(values), peak.value)
        length = INT16_ROW_LENGTH - INT16_ROUNDING * sqrt(width.to(F32))
        scale = maximum(sqrt(squares.value.sum()) / length, peak.value.max() / float(INT16_MAX))
        factor = 1.0 / maximum(scale, _SMALLEST_SCALE)
        for feature in loop(width, step=BLOCK):
            rounded = nearest_integer((floats + feature).load(BLOCK) * factor)
            (out[row].view(I16) + feature).store(rounded.to(I16))
        out[row][width // 2] = scale


def matmul_int16(
    isa: InstructionSet,
    task: Task,
    *,
    weights: Bytes,
    panel_pairs: Int,
    bias: Floats,
    activations: FloatRows,
    rows: Ints,
    width: Int,
    residual: FloatRows,
    out: FloatRows,
) -> None:
    """Multiply two panels by one block of rows for each item. `residual` may be null."""
    panel_bytes, most = Int16Format.of(isa).panel_bytes(width), isa.sweep.accumulators // 2
    for item in task.items():
        first, pair = item // panel_pairs * BLOCK_ROWS, item % panel_pairs
        stop, column = minimum(first + BLOCK_ROWS, rows[0]), pair * 2 * isa.lanes
        panels = [weights + (2 * pair + which) * panel_bytes for which in (0, 1)]
        for row in loop(stop, start=first, step=most):
            inputs = Strided(activations[row], activations.stride)
            corner, height = Strided(out[row] + column, out.stride), minimum(stop - row, most)
            for known in specialized(height, most):
                tile = partial(_tile, isa, known)
                out_of_line(tile, *panels, inputs, width // 2, bias + column, corner)
            with when(residual.base.address > 0):
                for r in loop(height):
                    addend = (residual[row + r] + column).load(2 * isa.lanes)
                    corner[r].store(corner[r].load(2 * isa.lanes) + addend)


def _tile(
    isa: InstructionSet,
    height: int,
    left: Pointer,
    right: Pointer,
    activations: Strided,
    pairs: Value,
    bias: Pointer,
    out: Strided,
) -> None:
    lanes, panels = isa.lanes, (left.view(I32), right.view(I32))
    rows = [activations.base + activations.stride * row for row in range(height)]
    sums = [[Variable(constant(0, I32, lanes)) for _ in panels] for _ in rows]
    for first in loop(pairs, step=_PAIRS_PER_STEP):
        for pair in (first + within for within in range(_PAIRS_PER_STEP)):
            weights = [(panel + (pair + 1) * lanes).load(lanes) for panel in panels]
            for row, row_sums in zip(rows, sums, strict=True):
                x = row.view(I32)[pair].spread(lanes)
                for w, total in zip(weights, row_sums, strict=True):
                    total.value = isa.add_pair_products(total.value, w, x)
    for number, (row, row_sums) in enumerate(zip(rows, sums, strict=True)):
        for which, (panel, total) in enumerate(zip(panels, row_sums, strict=True)):
            scales, shifts = panel.view(F32).load(lanes), (bias + which * lanes).load(lanes)
            result = isa.multiply_add(total.value.to(F32), scales * row[pairs], shifts)
            (out.base + out.stride * number + which * lanes).store(result)
