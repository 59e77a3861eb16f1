"""The Gumbel-max draw, with the noise that `backends.noise` defines."""

import math

from outrider.backends import noise
from outrider.jit.emitter import F32, I32, I64
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Float, Floats, Int, Ints, Task
from outrider.jit.maths import log, polynomial
from outrider.jit.values import Value, constant, lane_numbers, minimum, select


def draw(
    isa: InstructionSet,
    task: Task,
    *,
    logits: Floats,
    count: Int,
    temperature: Float,
    floor: Float,
    key_low: Int,
    key_high: Int,
    out: Ints,
) -> None:
    """Draw among `count` logits, which fill at least a vector. A tie goes to the lowest token."""
    best = Variable(constant(-math.inf, F32, isa.lanes))
    winners = Variable(constant(0, I32, isa.lanes))
    for step in loop(count, step=isa.lanes):
        first = minimum(step, count - isa.lanes)  # the last vector overlaps the one before
        values = (logits + first).load(isa.lanes)
        with when(values.max() >= floor):
            tokens = lane_numbers(isa.lanes) + first.to(I32)
            bits = _mix(_mix(tokens ^ key_low.to(I32)) + key_high.to(I32))
            scores = values + temperature * _gumbel(isa, bits)
            better = (values >= floor) & (scores > best.value)
            best.value = select(better, scores, best.value)
            winners.value = select(better, tokens, winners.value)
    tied = select(best.value >= best.value.max(), winners.value, 2**31 - 1)
    out[0] = tied.reduce(minimum).to(I64)


def _mix(bits: Value) -> Value:
    for shift, multiplier in zip(noise.MIX_SHIFTS, (*noise.MIX_MULTIPLIERS, 1), strict=True):
        bits = (bits ^ bits.shift_in_zeros(shift)) * multiplier
    return bits


def _gumbel(isa: InstructionSet, bits: Value) -> Value:
    whole = bits.shift_in_zeros(32 - noise.UNIFORM_BITS).to(F32)
    u = minimum((whole + 0.5) * 2.0**-noise.UNIFORM_BITS, noise.LARGEST_UNIFORM)
    # `1 - u` would round a small u away, so there the series of -log(1 - u) stands in.
    series = u * polynomial(isa, u, [1 / power for power in range(1, 6)])
    return -log(isa, select(u < 2.0**-5, series, -log(isa, 1.0 - u)))
