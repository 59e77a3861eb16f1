"""Elementary functions from plain arithmetic: every lane rounds alike, and no libm is called."""

import math

from outrider.jit.emitter import F32, I32
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.values import Value, constant, maximum, minimum, select

# Floats of this size have no fraction, so adding it rounds to the nearest whole number.
_ROUNDER = 1.5 * 2**23
# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS = 23
_EXP_RANGE = 80.0


def nearest_integer(x: Value) -> Value:
    """Round to an integer, for |x| < 2**22. Ties go to the even number."""
    return (x + _ROUNDER).view(I32) - constant(_ROUNDER, F32).view(I32)


def polynomial(isa: InstructionSet, x: Value, coefficients: list[float]) -> Value:
    """Compute `sum(c[i] * x**i)` by Horner's rule."""
    total = constant(coefficients[-1], F32, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = isa.multiply_add(total, x, constant(coefficient, F32, x.lanes))
    return total


def exp(isa: InstructionSet, x: Value) -> Value:
    """Compute `2**n * exp(r)` with |r| <= ln(2) / 2. It is 0 below -80 and constant above 80."""
    capped = minimum(x, _EXP_RANGE)
    n = nearest_integer(capped * math.log2(math.e))
    r = capped - n.to(F32) * _LN2_HIGH - n.to(F32) * _LN2_LOW
    series = polynomial(isa, r, [1 / math.factorial(power) for power in range(8)])
    two_to_the_n = ((n + 127) << _MANTISSA_BITS).view(F32)
    return select(x < -_EXP_RANGE, 0.0, series * two_to_the_n)


def sigmoid(isa: InstructionSet, x: Value) -> Value:
    return 1.0 / (1.0 + exp(isa, -x))


def softplus(isa: InstructionSet, x: Value) -> Value:
    """Use `ln(1 + e) = 2 * atanh(e / (2 + e))`, which is accurate for a small `e = exp(-|x|)`."""
    e = exp(isa, -abs(x))
    s = e / (2.0 + e)
    # Below this its square changes nothing, and could be a slow subnormal.
    floored = maximum(s, 1e-9)
    series = polynomial(isa, floored * floored, [2 / k for k in range(1, 17, 2)])
    return maximum(x, 0.0) + s * series


def log(isa: InstructionSet, x: Value) -> Value:
    """Compute `n * ln(2) + 2 * atanh((m - 1) / (m + 1))`, for `x = 2**n * m > 0` and m near 1."""
    n = (x.view(I32) - constant(math.sqrt(0.5), F32).view(I32)) >> _MANTISSA_BITS
    m = (x.view(I32) - (n << _MANTISSA_BITS)).view(F32)
    s = (m - 1.0) / (m + 1.0)
    return n.to(F32) * math.log(2) + s * polynomial(isa, s * s, [2 / k for k in (1, 3, 5, 7, 9)])
