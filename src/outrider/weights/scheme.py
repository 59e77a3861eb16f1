"""How a quantized type is described: as integer codes, and the scales that they take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray, FloatArray

EACH_BYTE = 0x01010101

# Four codes to a word of 32 bits, in the order of their inputs.
Words = NDArray[np.integer]


class Unpacked(NamedTuple):
    """A quantized tensor's numbers. The first axis of each array counts the stored blocks."""

    codes: Words
    halves: ByteArray  # A block's scale and its minimums' scale, as half floats, or one byte.
    multipliers: ByteArray | None = None  # For each sub-block, a signed byte for each half float.
    global_scales: FloatArray | None = None  # For each row, a multiplier and a divisor.
    indices: NDArray[np.uint16] | None = None  # For each run of weights, its entry in the codebook.
    signs: ByteArray | None = None  # A bit for each weight, the earliest lowest. One is negative.


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A format in which a weight is `scale * (code - zero_point) - minimum`.

    With `levels`, it is `scale * levels[code]` instead.

    With a `codebook`, the codes come in runs of four or eight, and each run is one of its rows.
    Where the type has signs, a code's top bit is its sign, which the codebook leaves out.
    """

    unpack: Callable[[ByteArray], Unpacked]
    bits: int
    zero_point: int = 0
    levels: tuple[int, ...] = ()
    block: int = 32  # The weights that share a scale and a minimum.
    nested: bool = False  # Scales are multiples of half floats that a superblock shares.
    has_minimums: bool = False
    has_exponents: bool = False  # A scale is a byte e that stands for 2 ** (e - 128).
    has_global_scales: bool = False  # A scale is half an E4M3 byte times its row's global scale.
    unit: float = 1.0  # A power of two that multiplies every scale.
    codebook: Callable[[], ByteArray] | None = None
    has_signs: bool = False
    # For a type whose unpacked `halves` are not a view of its blocks.
    write_halves: Callable[[ByteArray, ByteArray], None] | None = None


def words(data: ByteArray) -> Words:
    return np.ascontiguousarray(data).view(np.uint32)


def bit_fields(data: ByteArray, bits: int, run: int) -> Words:
    """Unpack fields of `bits` bits. Each `run` of bytes gives its lowest fields, then the next."""
    runs, mask = words(data).view(f"V{run}"), np.uint32((2**bits - 1) * EACH_BYTE)
    fields = [(runs.view(np.uint32) >> at & mask).view(runs.dtype) for at in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), -1).view(np.uint32)
