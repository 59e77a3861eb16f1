"""The ops between matmuls. Most can write straight into the next matmul's quantized input.

`width` is a whole number of blocks. Features past a row's true size are zero, and stay so.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from outrider.backends.cpu.kernels.activations import Layout, RowWriter
from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS, SEGMENT_FIRST
from outrider.backends.cpu.kernels.row_groups import RowGroups
from outrider.jit.emitter import F32, I32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Float, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import polynomial, sigmoid
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value, constant, lane_numbers, maximum, minimum, select, sqrt
from outrider.models.specs import GLU_CAP, GLU_SHARPNESS, LEAST_SQUARE, Activation
from outrider.weights.blocks import BLOCK

# The features of a row in one item: enough to stream from memory and to repay finding their place.
STRIP = 16 * BLOCK
# (1 + tanh(x)) / 2 is sigmoid(2x).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_TANH_SERIES, _TANH_SERIES_REACH = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835], 0.25
# The normal distribution function is `sigmoid(x * p(x * x))`. This fit puts GELU within 1e-6.
_PROBIT_FIT = [1.5957459, 0.072729833, -1.1471033e-4, -9.4796444e-5, 5.6249844e-6, -1.1421911e-7]
_PROBIT_REACH = 30.0


class _Place(NamedTuple):
    row: Value
    feature: Value
    write: RowWriter


class ActivationKind(NamedTuple):
    """An activation function as `result(x, sigmoid(argument(x)))`, so that all share a sigmoid."""

    argument: Callable[[InstructionSet, Value], Value]
    result: Callable[[InstructionSet, Value, Value], Value]


def _tanh(isa: InstructionSet, x: Value, doubled: Value) -> Value:
    """Use the series near zero, where `2 * sigmoid(2 * x) - 1` would lose its digits."""
    series = x * polynomial(isa, x * x, _TANH_SERIES)
    return select(abs(x) < _TANH_SERIES_REACH, series, 2.0 * doubled - 1.0)


def tanh(isa: InstructionSet, x: Value) -> Value:
    return _tanh(isa, x, sigmoid(isa, 2.0 * x))


def _signed_root(isa: InstructionSet, x: Value) -> Value:
    root = sqrt(maximum(abs(x), LEAST_SQUARE))
    return select(x < 0.0, -root, select(x > 0.0, root, x))


FUNCTIONS: dict[Activation, ActivationKind] = {
    "silu": ActivationKind(lambda isa, x: x, lambda isa, x, s: x * s),
    "gelu": ActivationKind(
        lambda isa, x: _GELU_SLOPE * (x + 0.044715 * x * x * x), lambda isa, x, s: x * s
    ),
    "gelu_erf": ActivationKind(
        lambda isa, x: x * polynomial(isa, minimum(x * x, _PROBIT_REACH), _PROBIT_FIT),
        lambda isa, x, s: x * s,
    ),
    "relu": ActivationKind(lambda isa, x: x, lambda isa, x, s: maximum(x, 0.0)),
    "sigmoid": ActivationKind(lambda isa, x: x, lambda isa, x, s: s),
    "tanh": ActivationKind(lambda isa, x: 2.0 * x, _tanh),
    "identity": ActivationKind(lambda isa, x: x, lambda isa, x, s: x),
    "root_sigmoid": ActivationKind(_signed_root, lambda isa, x, s: s),
    "capped_glu": ActivationKind(
        lambda isa, x: GLU_SHARPNESS * minimum(x, GLU_CAP),
        lambda isa, x, s: minimum(x, GLU_CAP) * s,
    ),
}


def gather(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: FloatRows,
    sources: Ints,
    factor: Float,
    weight: Floats,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """Set `out[row] = factor * x[sources[row]] * weight`, where `weight` may be null."""
    for at in _places(layout, task, out, rows, width):
        y = Variable(factor * (x[sources[at.row]] + at.feature).load(BLOCK))
        with when(weight.address > 0):
            y.value *= (weight + at.feature).load(BLOCK)
        at.write(at.feature, y.value)


def add(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: FloatRows,
    y: FloatRows,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    for at in _places(layout, task, out, rows, width):
        at.write(at.feature, _load(x, at) + _load(y, at))


def activate(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: FloatRows,
    single: Int,
    size: Int,
    function: Int,
    times: FloatRows,
    limit: Float,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """Set `out = FUNCTIONS[function](min(x, limit)) * clip(times, -limit, limit)`.

    `times` may be null. A `single` x has one feature, which stands for all.
    """
    for at in _places(layout, task, out, rows, width):
        inputs = Variable(x.base[at.row * x.stride].spread(BLOCK))
        with when(single.equals(0)):
            inputs.value = _load(x, at)
        with when(limit < math.inf):
            inputs.value = minimum(inputs.value, limit)
        y = Variable(inputs.value)
        for number, each in enumerate(FUNCTIONS.values()):
            with when(function.equals(number)):
                y.value = each.argument(isa, inputs.value)
        squashed = sigmoid(isa, y.value)
        for number, each in enumerate(FUNCTIONS.values()):
            with when(function.equals(number)):
                y.value = each.result(isa, inputs.value, squashed)
        with when(times.base.address > 0):
            factors = Variable(_load(times, at))
            with when(limit < math.inf):
                factors.value = minimum(maximum(factors.value, -limit), limit)
            with when(function.equals(list(FUNCTIONS).index("capped_glu"))):
                factors.value = minimum(maximum(factors.value, -GLU_CAP), GLU_CAP) + 1.0
            y.value *= factors.value
        with when(at.feature + BLOCK > size):  # not every function is zero at zero
            y.value = select(lane_numbers(BLOCK) < (size - at.feature).to(I32), y.value, 0.0)
        at.write(at.feature, y.value)


def norm(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: FloatRows,
    size: Int,
    weight: Floats,
    bias: Floats,
    epsilon: Float,
    centered: Int,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """Apply RMSNorm, or LayerNorm if `centered`, to one row for each item."""
    for row in task.items():
        features, mean = x[row], Variable(0.0)
        with when(centered > 0):
            mean.value = _mean(features, size, BLOCK, lambda values: values)
        scale = _inverse_deviation(features, size, BLOCK, mean.value, epsilon)
        write = layout.writer(out, RowGroups(rows), width, row)
        for feature in loop(width, step=BLOCK):
            values, gains, shifts = ((p + feature).load(BLOCK) for p in (features, weight, bias))
            write(feature, (values - mean.value) * scale * gains + shifts)


def norm_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    heads: Int,
    size: Int,
    weight: Floats,
    epsilon: Float,
    out: FloatRows,
) -> None:
    """Apply RMSNorm to one head of one row for each item."""
    for item in task.items():
        row, first = item // heads, item % heads * size
        features, target = x[row] + first, out[row] + first
        scale = _inverse_deviation(features, size, isa.lanes, constant(0, F32), epsilon)
        for feature in loop(size, step=isa.lanes):
            values, gains = ((each + feature).load(isa.lanes) for each in (features, weight))
            (target + feature).store_first(size - feature, values * scale * gains)


def copy(isa: InstructionSet, task: Task, *, x: FloatRows, size: Int, out: FloatRows) -> None:
    """Copy one row for each item, and write nothing past its `size` features."""
    for row in task.items():
        for feature in loop(size, step=isa.lanes):
            values = (x[row] + feature).load(isa.lanes)
            (out[row] + feature).store_first(size - feature, values)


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
    """Convolve one row with those before it for each item. `base` needs a vector of padding."""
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


def _inverse_deviation(x: Pointer, size: Value, lanes: int, mean: Value, epsilon: Value) -> Value:
    return 1.0 / sqrt(_mean(x, size, lanes, lambda v: (v - mean) * (v - mean)) + epsilon)


def _mean(x: Pointer, size: Value, lanes: int, term: Callable[[Value], Value]) -> Value:
    total = Variable(constant(0, F32, lanes))
    for first in loop(size, step=lanes):
        inside = lane_numbers(lanes) < (size - first).to(I32)
        total.value += select(inside, term((x + first).load(lanes)), 0.0)
    return total.value.sum() / size.to(F32)


def _places(
    layout: Layout, task: Task, out: Pointer, rows: Pointer, width: Value
) -> Iterator[_Place]:
    """Yield the blocks of one strip of one row for each item. Rows change fastest, as in a tile."""
    row_groups = RowGroups(rows)
    for item in task.items():
        row, first = item % row_groups.rows, item // row_groups.rows * STRIP
        write = layout.writer(out, row_groups, width, row)
        for feature in loop(minimum(first + STRIP, width), start=first, step=BLOCK):
            yield _Place(row, feature, write)


def _load(x: Strided, at: _Place) -> Value:
    return (x[at.row] + at.feature).load(BLOCK)
