"""Integer dot products, as each kind of processor does them best.

Each 32-bit lane adds up four weight codes times four signed activation bytes, exactly.
A stored code is its weight plus `zero_point`. The caller's `correction`, which is
`-zero_point * sum(activations)`, takes that offset out of a block's total again.
"""

from dataclasses import dataclass

from outrider.jit.emitter import I8, I16, I32
from outrider.jit.values import Value, constant, intrinsic, vector_type


@dataclass(frozen=True)
class DotProduct:
    """Plain vector arithmetic on signed codes, which any processor can run."""

    zero_point: int

    def start(self, correction: Value) -> Value:
        return correction

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        w, x = codes.view(I16), activations.view(I16)
        # Two products fit 16 bits, because an activation is never -128.
        pairs = (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8)
        return total + (pairs.view(I32) << 16 >> 16) + (pairs.view(I32) >> 16)

    def finish(self, total: Value, correction: Value) -> Value:
        return total


class VnniDot(DotProduct):
    """One instruction, for unsigned codes."""

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        return intrinsic("llvm.x86.avx512.vpdpbusd.512", total.raw.type, total, codes, activations)


class Avx2ByteDot(DotProduct):
    """Signed codes. Unsigned ones would saturate, so their signs move to the activations."""

    def start(self, correction: Value) -> Value:
        return constant(0, I32, 8)

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        signed = intrinsic("llvm.x86.avx2.psign.b", vector_type(I8, 32), activations, codes)
        return total + _widen_pairs(_multiply_pairs(abs(codes), signed))


class Avx2NibbleDot(DotProduct):
    """Codes below 16. A whole block of their products fits 16-bit lanes, and widens once."""

    def start(self, correction: Value) -> Value:
        return constant(0, I16, 16)

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        return total + _multiply_pairs(codes, activations)

    def finish(self, total: Value, correction: Value) -> Value:
        return _widen_pairs(total) + correction


def _multiply_pairs(unsigned: Value, signed: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.ub.sw", vector_type(I16, 16), unsigned, signed)


def _widen_pairs(pairs: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.wd", vector_type(I32, 8), pairs, constant(1, I16, 16))
