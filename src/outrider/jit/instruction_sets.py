"""The instruction sets, which hold everything that differs between processors."""

import ctypes
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from llvmlite import binding

from outrider.api.errors import ConfigError
from outrider.jit.dot_products import (
    DotProduct,
    NeonDot,
    NeonMatrixDot,
    PairsByteDot,
    PairsNarrowDot,
    VnniDot,
    add_pair_products,
)
from outrider.jit.emitter import F16, F32, I8, I16, I32, I64, VOID
from outrider.jit.values import Value, constant, constants, intrinsic, select
from outrider.system.topology import sysctl

# A half's bits, moved 13 places up, read as a float that is this many times too small.
_HALF_BIAS = 2.0**112
_ARM_MACHINES = ("aarch64", "arm64")
# For each of ARM's extensions: Linux's word of capabilities, its bit there, and macOS's name.
_ARM_EXTENSIONS = {"dotprod": (16, 1 << 20, "FEAT_DotProd"), "i8mm": (26, 1 << 13, "FEAT_I8MM")}


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The piece of a matmul that is computed in one sweep of the weights.

    Attributes:
        rows: The most rows that share the sweep.
        prefetch_bytes: How far it reads ahead. Less starves tall tiles, and more slows one row.
        unrolled: A block is straight code.
        skewed: Each of eight lanes starts at a different input, which spares a broadcast.
        holds_codes: A whole block's codes stay in registers, while the rows pass one by one.
    """

    rows: int
    prefetch_bytes: int = 8192
    unrolled: bool = False
    skewed: bool = False
    holds_codes: bool = False


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Attention's tile: the most queries that share a read, and the registers for their sums."""

    queries: int
    accumulators: int


@dataclass(frozen=True, kw_only=True, eq=False)
class InstructionSet:
    """An instruction set. This base class is portable: it needs no FMA, half floats or libm.

    Attributes:
        features: What LLVM may use. Code is compiled for exactly these, whatever the host has.
        lanes: 32-bit lanes in a vector.
        dots: The dot product for weight codes of each width in bits.
        on_trial: It is the default only where it proves right, and faster than the next set.
    """

    name: str
    features: tuple[str, ...]
    lanes: int
    tile: Tile
    sweep: Sweep
    dots: Mapping[int, DotProduct]
    on_trial: bool = False
    # Whether `add_pair_products` does twice the work of `multiply_add` in the same time.
    multiplies_pairs: ClassVar[bool] = False

    @property
    def multiplies_signed_bytes(self) -> bool:
        """Say whether its dot products take codes that are negative, as x86's do not."""
        return not self.dots[8].zero_point

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def add_pair_products(self, total: Value, a: Value, b: Value) -> Value:
        """Add the dot product of the two 16-bit integers in each lane of `a` and of `b`."""
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    def from_half(self, bits: Value) -> Value:
        """Widen finite half floats, which are given as 16-bit integers."""
        wide = bits.to(I32)
        magnitude = wide & 0x7FFF
        normal = ((magnitude << 13) + (112 << 23)).view(F32)
        size = select(magnitude < 0x400, magnitude.to(F32) * 2.0**-24, normal)
        return (size.view(I32) | (wide >> 15 << 31)).view(F32)

    def to_half(self, x: Value) -> Value:
        """Return the bits of the nearest half float, for |x| <= 65504."""
        size = abs(x)
        moved = (size * (1 / _HALF_BIAS)).view(I32)
        normal = (moved + 0xFFF + ((moved >> 13) & 1)) >> 13
        subnormal = (size + 0.5).view(I32) & 0x7FF  # floats near 0.5 lie 2**-24 apart
        sign = (x.view(I32) >> 16) & 0x8000
        return (select(size < 2.0**-14, subnormal, normal) | sign).to(I16)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte of `indices` with that entry of a table of 16 bytes."""
        choices = [constant(entry, I8, indices.lanes) for entry in table]
        for bit in range(4):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [select((indices & 1 << bit) > 0, odd, even) for even, odd in pairs]
        return choices[0]

    def pause(self) -> None:
        """Tell the core that this thread is only waiting."""

    def ticks(self) -> Value:
        """Read the cycle counter on x86 and ARM. Elsewhere that may be privileged, so return 0."""
        if platform.machine() in ("x86_64", *_ARM_MACHINES):
            return intrinsic("llvm.readcyclecounter", I64)
        return constant(0, I64)


class _WithFmaAndHalves(InstructionSet):
    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        a, b = a.spread(c.lanes), b.spread(c.lanes)
        return intrinsic(f"llvm.fma.{c.suffix}", c.raw.type, a, b, c)

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)


class _ModernX86(_WithFmaAndHalves):
    multiplies_pairs = True

    def add_pair_products(self, total: Value, a: Value, b: Value) -> Value:
        return add_pair_products(total, a.view(I16), b.view(I16))

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        name = "llvm.x86.avx512.pshuf.b.512" if indices.lanes == 64 else "llvm.x86.avx2.pshuf.b"
        repeated = constants([*table] * (indices.lanes // 16), I8)
        return intrinsic(name, indices.raw.type, repeated, indices)

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


class _Arm(_WithFmaAndHalves):
    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        name = "llvm.aarch64.neon.tbl1.v16i8"
        return intrinsic(name, indices.raw.type, constants(table, I8), indices)

    def pause(self) -> None:
        intrinsic("llvm.aarch64.isb", VOID, constant(15, I32))  # `yield` does not wait at all


def _dots(kind: type[DotProduct], byte_zero_point: int) -> dict[int, DotProduct]:
    return {8: kind(byte_zero_point), 6: kind(32), 5: kind(16), 4: kind(8)}


_VNNI_DOTS = _dots(VnniDot, byte_zero_point=128)

AVX2 = _ModernX86(
    name="avx2",
    features=("avx2", "fma", "f16c"),
    lanes=8,
    tile=Tile(rows=8, prefetch_bytes=4096, unrolled=True, skewed=True),
    sweep=Sweep(queries=6, accumulators=12),
    dots={
        8: PairsByteDot(zero_point=128, bounds_pairs=True),
        6: PairsNarrowDot(zero_point=32, bounds_pairs=True),
        5: PairsNarrowDot(zero_point=16, bounds_pairs=True),
        4: PairsNarrowDot(zero_point=8),
    },
)
AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    features=(*AVX2.features, "avxvnni"),
    tile=replace(AVX2.tile, skewed=False),
    dots=_VNNI_DOTS,
    on_trial=True,
)
AVX512_BW = _ModernX86(
    name="avx512-bw",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    lanes=16,
    tile=Tile(rows=16),
    sweep=Sweep(queries=6, accumulators=24),
    dots=AVX2.dots,
    on_trial=True,
)
AVX512_VNNI = replace(
    AVX512_BW,
    name="avx512-vnni",
    features=(*AVX512_BW.features, "avx512vnni"),
    dots=_VNNI_DOTS,
    on_trial=False,
)
NEON = _Arm(
    name="neon-dotprod",
    features=("neon", "dotprod"),
    lanes=4,
    tile=Tile(rows=8, prefetch_bytes=2048, holds_codes=True),
    sweep=Sweep(queries=6, accumulators=24),
    dots=_dots(NeonDot, byte_zero_point=0),
)
NEON_I8MM = replace(
    NEON,
    name="neon-i8mm",
    features=(*NEON.features, "i8mm"),
    dots=_dots(NeonMatrixDot, byte_zero_point=0),
    on_trial=True,
)
PORTABLE = InstructionSet(
    name="portable",
    features=(),
    lanes=4,
    tile=Tile(rows=4),
    sweep=Sweep(queries=2, accumulators=8),
    dots=_dots(DotProduct, byte_zero_point=0),
)
FASTEST_FIRST = {
    isa.name: isa for isa in (AVX512_VNNI, AVX_VNNI, AVX512_BW, AVX2, NEON_I8MM, NEON, PORTABLE)
}


def host_features() -> frozenset[str]:
    """Return LLVM's names for the features that this processor and its system support."""
    if platform.machine() in _ARM_MACHINES:  # LLVM does not detect its extensions
        return frozenset(["neon", *filter(_has_arm_extension, _ARM_EXTENSIONS)])
    try:
        return frozenset(name for name, on in binding.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM has no detection for this kind of processor
        return frozenset()


def runnable() -> list[InstructionSet]:
    """Return the instruction sets that run on this machine, fastest first."""
    features = host_features()
    return [isa for isa in FASTEST_FIRST.values() if features.issuperset(isa.features)]


def choose(name: str | None) -> InstructionSet:
    """Return the named instruction set, or else the fastest here that needs no trial."""
    choices = runnable()
    for isa in choices:
        if name == isa.name or (name is None and not isa.on_trial):
            return isa
    problem = "does not run on this processor" if name in FASTEST_FIRST else "is unknown"
    names = ", ".join(isa.name for isa in choices)
    raise ConfigError(f"instruction set {name!r} {problem}; choose from {names}")


def _has_arm_extension(name: str) -> bool:
    word, bit, name_on_macos = _ARM_EXTENSIONS[name]
    if sys.platform == "darwin":  # Every Mac has the first, though macOS 11 does not list it.
        return name == "dotprod" or sysctl(f"hw.optional.arm.{name_on_macos}") == "1"
    return bool(ctypes.CDLL(None).getauxval(word) & bit)
