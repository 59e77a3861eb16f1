"""Takes the quantized types apart into integer codes and their scales, without rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.types import WeightType

BLOCK, SUPERBLOCK = 32, 256
EACH_BYTE = 0x01010101

# Four codes to a word of 32 bits, in the order of their inputs.
Words = NDArray[np.integer]


class Unpacked(NamedTuple):
    """A quantized tensor's numbers. The first axis of each array counts the stored blocks."""

    codes: Words
    halves: ByteArray  # A block's scale and its minimums' scale, as half floats, or one byte.
    multipliers: ByteArray | None = None  # For each sub-block, a signed byte for each half float.
    global_scales: FloatArray | None = None  # For each row, a multiplier and a divisor.


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A format in which a weight is `scale * (code - zero_point) - minimum`.

    With `levels`, it is `scale * levels[code]` instead.
    """

    unpack: Callable[[ByteArray], Unpacked]
    bits: int
    zero_point: int = 0
    levels: tuple[int, ...] = ()
    block: int = BLOCK  # The weights that share a scale and a minimum.
    nested: bool = False  # Scales are multiples of half floats that a superblock shares.
    has_minimums: bool = False
    has_exponents: bool = False  # A scale is a byte e that stands for 2 ** (e - 128).
    has_global_scales: bool = False  # A scale is half an E4M3 byte times its row's global scale.


def unpack(rows: ByteArray, kind: WeightType) -> Unpacked:
    if not kind.header_bytes:
        return SCHEMES[kind].unpack(rows.reshape(-1, kind.block_bytes))
    headers, blocks = np.hsplit(rows, [kind.header_bytes])
    parts = SCHEMES[kind].unpack(blocks.reshape(-1, kind.block_bytes))
    return parts._replace(global_scales=headers.copy().view(np.float32))


def _q8_0(blocks: ByteArray) -> Unpacked:
    return Unpacked(_words(blocks[:, 2:]) ^ np.uint32(0x80 * EACH_BYTE), blocks[:, :2])


def _q4_0(blocks: ByteArray) -> Unpacked:
    return Unpacked(bit_fields(blocks[:, 2:], bits=4, run=16), blocks[:, :2])


def _mxfp4(blocks: ByteArray) -> Unpacked:
    return Unpacked(bit_fields(blocks[:, 1:], bits=4, run=16), blocks[:, :1])


def _nvfp4(blocks: ByteArray) -> Unpacked:
    pairs = blocks[:, 1:].astype(np.uint16)
    return Unpacked(((pairs | pairs << 4) & 0x0F0F).view(np.uint32), blocks[:, :1])


def _q5_0(blocks: ByteArray) -> Unpacked:
    fifth_bits = _words(np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little"))
    return Unpacked(bit_fields(blocks[:, 6:], bits=4, run=16) | fifth_bits << 4, blocks[:, :2])


def _q4_k(blocks: ByteArray) -> Unpacked:
    multipliers = np.stack(quants.Q4_K.get_scale_min(blocks[:, 4:16]), axis=2)
    return Unpacked(bit_fields(blocks[:, -128:], bits=4, run=32), blocks[:, :4], multipliers)


def _q5_k(blocks: ByteArray) -> Unpacked:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | bit_fields(blocks[:, 16:48], bits=1, run=32) << 4)


def _q6_k(blocks: ByteArray) -> Unpacked:
    low = bit_fields(blocks[:, :128], bits=4, run=64)
    high = bit_fields(blocks[:, 128:192], bits=2, run=32)
    return Unpacked(low | high << 4, blocks[:, 208:], blocks[:, 192:208])


def _iq4_xs(blocks: ByteArray) -> Unpacked:
    index = np.arange(8, dtype=np.uint32)
    high = (_words(blocks[:, :4]) >> (16 + 2 * index)) & 3
    low = (_words(blocks[:, 4:8]) >> (4 * index)) & 15
    multipliers = ((low | high << 4) - 32).astype(np.uint8)
    return Unpacked(bit_fields(blocks[:, 8:], bits=4, run=16), blocks[:, :2], multipliers)


def _words(data: ByteArray) -> Words:
    return np.ascontiguousarray(data).view(np.uint32)


def bit_fields(data: ByteArray, bits: int, run: int) -> Words:
    """Unpack fields of `bits` bits. Each `run` of bytes gives its lowest fields, then the next."""
    runs, mask = _words(data).view(f"V{run}"), np.uint32((2**bits - 1) * EACH_BYTE)
    fields = [(runs.view(np.uint32) >> at & mask).view(runs.dtype) for at in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), -1).view(np.uint32)


_LEVELS, _FP4_LEVELS = tuple(quants.IQ4_NL.kvalues), quants.MXFP4.kvalues
SCHEMES = {
    WeightType.Q8_0: Scheme(unpack=_q8_0, bits=8, zero_point=128),
    WeightType.Q6_K: Scheme(unpack=_q6_k, bits=6, zero_point=32, block=16, nested=True),
    WeightType.Q5_K: Scheme(unpack=_q5_k, bits=5, nested=True, has_minimums=True),
    WeightType.Q5_0: Scheme(unpack=_q5_0, bits=5, zero_point=16),
    WeightType.Q4_K: Scheme(unpack=_q4_k, bits=4, nested=True, has_minimums=True),
    WeightType.Q4_0: Scheme(unpack=_q4_0, bits=4, zero_point=8),
    WeightType.IQ4_XS: Scheme(unpack=_iq4_xs, bits=4, levels=_LEVELS, nested=True),
    WeightType.IQ4_NL: Scheme(unpack=_q4_0, bits=4, levels=_LEVELS),
    WeightType.MXFP4: Scheme(unpack=_mxfp4, bits=4, levels=_FP4_LEVELS, has_exponents=True),
    WeightType.NVFP4: Scheme(
        unpack=_nvfp4, bits=4, levels=_FP4_LEVELS, block=16, has_global_scales=True
    ),
}
