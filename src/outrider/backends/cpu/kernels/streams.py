"""Hyper-connections, whose residual streams lie side by side in a row."""

import math

from outrider.jit.emitter import F32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Float, FloatRows, Floats, Int, Task
from outrider.jit.maths import exp, sigmoid
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, maximum


def stream_coefficients(
    isa: InstructionSet,
    task: Task,
    *,
    logits: FloatRows,
    base: Floats,
    scales: Floats,
    count: Int,
    iterations: Int,
    epsilon: Float,
    out: FloatRows,
) -> None:
    """Compute one row's pre, post and mix for each item. They are too few to fill vectors."""
    for row in task.items():
        own, pre = logits[row], out[row]
        post, mix = pre + count, pre + 2 * count
        for i in loop(count):
            pre[i] = sigmoid(isa, own[i] * scales[0] + base[i]) + epsilon
            post[i] = 2.0 * sigmoid(isa, own[count + i] * scales[1] + base[count + i])
            first = (2 + i) * count
            for j in loop(first + count, start=first):
                pre[j] = own[j] * scales[2] + base[j]
            _softmax(isa, pre + first, count, epsilon)
        for iteration in loop(iterations):
            with when(iteration > 0):
                for i in loop(count):
                    _normalize(mix + i * count, count, 1, epsilon)
            for j in loop(count):
                _normalize(mix + j, count, count, epsilon)


def mix_streams(
    isa: InstructionSet,
    task: Task,
    *,
    streams: FloatRows,
    count: Int,
    size: Int,
    mix: FloatRows,
    results: Int,
    x: FloatRows,
    post: FloatRows,
    out: FloatRows,
) -> None:
    """Set one row's result j to `post[j] * x + sum(mix[i, j] * streams[i])` for each item.

    `mix` is [count, results]. `x` and `post` may be null.
    """
    for item in task.items():
        row, j = item // results, item % results
        for feature in loop(size, step=isa.lanes):
            total = Variable(constant(0, F32, isa.lanes))
            with when(x.base.address > 0):
                total.value = post[row][j] * (x[row] + feature).load(isa.lanes)
            for i in loop(count):
                stream = (streams[row] + i * size + feature).load(isa.lanes)
                total.value = isa.multiply_add(stream, mix[row][i * results + j], total.value)
            (out[row] + j * size + feature).store_first(size - feature, total.value)


def _softmax(isa: InstructionSet, x: Pointer, count: Value, floor: Value) -> None:
    """Set `x = softmax(x) + floor`."""
    peak = Variable(-math.inf)
    for i in loop(count):
        peak.value = maximum(peak.value, x[i])
    for i in loop(count):
        x[i] = exp(isa, x[i] - peak.value)
    _normalize(x, count, 1, 0.0)
    for i in loop(count):
        x[i] += floor


def _normalize(x: Pointer, count: Value, step: Value | int, epsilon: Value | float) -> None:
    total = Variable(0.0)
    for i in loop(count):
        total.value += x[i * step]
    for i in loop(count):
        x[i * step] /= total.value + epsilon
