"""Integer dot products, as each kind of processor does them best.

Each 32-bit lane adds up four weight codes times four signed activation bytes, exactly.
A stored code is its weight plus `zero_point`. The caller's `correction`, which is
`-zero_point * sum(activations)`, takes that offset out of a block's total again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.jit.emitter import I8, I16, I32
from outrider.jit.values import Value, constant, constants, intrinsic, opaque, vector_type


@dataclass(frozen=True)
class DotProduct:
    """Plain vector arithmetic on signed codes, which any processor can run.

    Attributes:
        bounds_pairs: It is exact only if each even activation and the next sum to within ±128.
    """

    zero_point: int
    bounds_pairs: bool = False

    def start(self, correction: Value) -> Value:
        return correction

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        w, x = codes.view(I16), activations.view(I16)
        # Two products fit 16 bits, because an activation is never -128.
        pairs = (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8)
        return total + (pairs.view(I32) << 16 >> 16) + (pairs.view(I32) >> 16)

    def finish(self, total: Value, correction: Value) -> Value:
        return total

    def longest_sum(self, largest_code: int) -> int:
        """Count the vectors of unsigned codes that a total can take: a power of two, up to 8."""
        return 8

    def add_times(
        self, exact: Value, total: Value, multipliers: Value, halves: Sequence[int]
    ) -> Value:
        """Add `total` times a 16-bit half of each lane's `multipliers`: 0 is the low one."""
        return exact + total * (multipliers << 16 - 16 * constants(halves, I32) >> 16)


class VnniDot(DotProduct):
    """VNNI's `vpdpbusd`, which takes unsigned codes."""

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"  # AVX-VNNI goes by this name too
        return intrinsic(name, total.raw.type, total, codes, activations)


class NeonDot(DotProduct):
    """NEON's `sdot`, which takes signed codes."""

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return intrinsic(name, total.raw.type, total, codes, activations)


class NeonMatrixDot(NeonDot):
    """Adds i8mm's `smmla`, which multiplies two rows by two outputs, eight inputs deep."""

    # With fewer, shuffling the codes into pairs costs more than `smmla` saves.
    rows_worth_pairing = 4

    def of_two_rows(self, codes: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        """Return both rows' sums over a block.

        `codes` are in the order of their inputs. Each vector of `inputs` has eight of the first
        row's, and then the same eight of the second's.
        """
        name, halves = "llvm.aarch64.neon.smmla.v4i32.v16i8", []
        for outputs in (0, 4, 1, 5), (2, 6, 3, 7):
            total = constant(0, I32, 4)
            for early, late, x in zip(codes[::2], codes[1::2], inputs, strict=True):
                weights = early.view(I32).pick(outputs, late.view(I32)).view(I8)
                total = intrinsic(name, total.raw.type, total, x, weights)
            halves.append(total)
        return [halves[0].pick(row, halves[1]) for row in ((0, 1, 4, 5), (2, 3, 6, 7))]


class PairsByteDot(DotProduct):
    """x86 without VNNI, on unsigned bytes. A pair of products saturates at 2**15 > 255 * 128."""

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        return _in_order(total + _widen_pairs(_multiply_pairs(codes, activations)))


class PairsNarrowDot(DotProduct):
    """The same on codes of under 8 bits. A block's products fit 16-bit lanes, and widen once.

    A lane adds eight pairs: at most 8 * 15 * 254, or with bounded pairs 8 * 31 * 128. Blocks
    of six-bit codes are half as long, so for them it is 4 * 63 * 128.
    """

    def start(self, correction: Value) -> Value:
        return constant(0, I16, 2 * correction.lanes)

    def add(self, total: Value, codes: Value, activations: Value) -> Value:
        return _in_order(total + _multiply_pairs(codes, activations))

    def finish(self, total: Value, correction: Value) -> Value:
        return _widen_pairs(total) + correction

    def longest_sum(self, largest_code: int) -> int:
        return next(count for count in (8, 4, 2, 1) if count * largest_code * 254 < 2**15)

    def add_times(
        self, exact: Value, total: Value, multipliers: Value, halves: Sequence[int]
    ) -> Value:
        twice = multipliers.view(I16).pick(
            at // 2 * 2 + halves[at // 2] for at in range(total.lanes)
        )
        return add_pair_products(exact, total, twice)


def _multiply_pairs(unsigned: Value, signed: Value) -> Value:
    name = "avx512.pmaddubs.w.512" if signed.lanes == 64 else "avx2.pmadd.ub.sw"
    return intrinsic(f"llvm.x86.{name}", vector_type(I16, signed.lanes // 2), unsigned, signed)


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """Add x86's `vpmaddwd` of 16-bit lanes."""
    return _in_order(total + _multiply_wide_pairs(a, b))


def _widen_pairs(pairs: Value) -> Value:
    return _multiply_wide_pairs(pairs, constant(1, I16, pairs.lanes))


def _multiply_wide_pairs(a: Value, b: Value) -> Value:
    name = "avx512.pmaddw.d.512" if a.lanes == 32 else "avx2.pmadd.wd"
    return intrinsic(f"llvm.x86.{name}", vector_type(I32, a.lanes // 2), a, b)


def _in_order(total: Value) -> Value:
    """Stop LLVM from regrouping an unrolled sum, which would run out of registers."""
    return opaque(total, register_class="v")
