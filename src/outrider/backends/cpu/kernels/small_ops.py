"""The work between matrix products. Most of it can write straight into a product's input.

`width` is a whole number of blocks. Features past a row's true size are zero, and stay so.
"""

import math
from collections.abc import Callable, Iterator

from outrider.backends.cpu.kernels.activations import Layout, Place
from outrider.backends.cpu.kernels.runs import Runs
from outrider.core.ops import Activation
from outrider.jit.emitter import F32, I32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Float, Floats, Int, Ints, Task
from outrider.jit.maths import sigmoid
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, lane_numbers, maximum, select, sqrt
from outrider.weights.blocks import BLOCK

# (1 + tanh(x)) / 2 is sigmoid(2x).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
FUNCTIONS: dict[Activation, Callable[[InstructionSet, Value], Value]] = {
    "silu": lambda isa, x: x * sigmoid(isa, x),
    "gelu": lambda isa, x: x * sigmoid(isa, _GELU_SLOPE * (x + 0.044715 * x * x * x)),
    "relu": lambda isa, x: maximum(x, 0.0),
}


def gather(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    sources: Ints,
    factor: Float,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """`out[row] = factor * x[sources[row]]`."""
    for at in _places(task, out, rows, width):
        layout.store(at, factor * (x + sources[at.row] * stride + at.feature).load(BLOCK))


def add(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: Floats,
    x_stride: Int,
    y: Floats,
    y_stride: Int,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    for at in _places(task, out, rows, width):
        layout.store(at, _load(x, x_stride, at) + _load(y, y_stride, at))


def activate(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    function: Int,
    times: Floats,
    times_stride: Int,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """`function` is a place in `FUNCTIONS`, and `times` may be null."""
    for at in _places(task, out, rows, width):
        y = Variable(_load(x, stride, at))
        for number, apply in enumerate(FUNCTIONS.values()):
            with when(function.equals(number)):
                y.value = apply(isa, y.value)
        with when(times.address > 0):
            y.value *= _load(times, times_stride, at)
        layout.store(at, y.value)


def norm(
    isa: InstructionSet,
    layout: Layout,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    size: Int,
    weight: Floats,
    bias: Floats,
    epsilon: Float,
    centered: Int,
    rows: Ints,
    width: Int,
    out: Bytes,
) -> None:
    """An item is a row."""
    for row in task.items():
        features, mean = x + row * stride, Variable(0.0)
        with when(centered > 0):
            mean.value = _mean(features, size, BLOCK, lambda values: values)
        scale = _inverse_spread(features, size, BLOCK, mean.value, epsilon)
        for feature in loop(width, step=BLOCK):
            values, gains, shifts = ((p + feature).load(BLOCK) for p in (features, weight, bias))
            place = Place(out, Runs(rows), width, row, feature)
            layout.store(place, (values - mean.value) * scale * gains + shifts)


def norm_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    heads: Int,
    size: Int,
    weight: Floats,
    epsilon: Float,
    out: Floats,
    out_stride: Int,
) -> None:
    """An item is one head of one row."""
    for item in task.items():
        row, first = item // heads, item % heads * size
        features, target = x + row * stride + first, out + row * out_stride + first
        scale = _inverse_spread(features, size, isa.lanes, constant(0, F32), epsilon)
        for feature in loop(size, step=isa.lanes):
            values, gains = ((each + feature).load(isa.lanes) for each in (features, weight))
            (target + feature).store_first(size - feature, values * scale * gains)


def copy(
    isa: InstructionSet,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    size: Int,
    out: Floats,
    out_stride: Int,
) -> None:
    """An item is a row. Nothing is written past its `size` features."""
    for row in task.items():
        for feature in loop(size, step=isa.lanes):
            values = (x + row * stride + feature).load(isa.lanes)
            (out + row * out_stride + feature).store_first(size - feature, values)


def _inverse_spread(x: Pointer, size: Value, lanes: int, mean: Value, epsilon: Value) -> Value:
    return 1.0 / sqrt(_mean(x, size, lanes, lambda v: (v - mean) * (v - mean)) + epsilon)


def _mean(x: Pointer, size: Value, lanes: int, term: Callable[[Value], Value]) -> Value:
    total = Variable(constant(0, F32, lanes))
    for first in loop(size, step=lanes):
        inside = lane_numbers(lanes) < (size - first).to(I32)
        total.value += select(inside, term((x + first).load(lanes)), 0.0)
    return total.value.sum() / size.to(F32)


def _places(task: Task, out: Pointer, rows: Pointer, width: Value) -> Iterator[Place]:
    """An item is one block of one row, in the order of the records."""
    runs = Runs(rows)
    for item in task.items():
        yield Place(out, runs, width, item % runs.rows, item // runs.rows * BLOCK)


def _load(x: Pointer, stride: Value, at: Place) -> Value:
    return (x + at.row * stride + at.feature).load(BLOCK)
