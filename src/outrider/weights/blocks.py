"""Takes the quantized types apart into integer codes and their scales, without rounding."""

import numpy as np
from gguf import quants

from outrider.system.arrays import ByteArray
from outrider.weights.low_bits import LOW_BIT_SCHEMES
from outrider.weights.scaled_blocks import split_nibbles
from outrider.weights.scheme import EACH_BYTE, Scheme, Unpacked, bit_fields, words
from outrider.weights.types import WeightType

BLOCK, SUPERBLOCK = 32, 256
# Q4_1 and Q5_1 add their minimums, where the other types subtract them.
_SECOND_SIGN = np.array([0, 0, 0, 0x80], np.uint8)


def unpack(rows: ByteArray, kind: WeightType) -> Unpacked:
    if not kind.header_bytes:
        return SCHEMES[kind].unpack(rows.reshape(-1, kind.block_bytes))
    headers, blocks = np.hsplit(rows, [kind.header_bytes])
    parts = SCHEMES[kind].unpack(blocks.reshape(-1, kind.block_bytes))
    return parts._replace(global_scales=headers.copy().view(np.float32))


def write_halves(blocks: ByteArray, kind: WeightType, halves: ByteArray) -> None:
    """Overwrite the scales of some blocks, so that `unpack` would find these `halves`."""
    if write := SCHEMES[kind].write_halves:
        write(blocks, halves)
    else:
        SCHEMES[kind].unpack(blocks).halves[:] = halves


def _q8_0(blocks: ByteArray) -> Unpacked:
    return Unpacked(words(blocks[:, 2:]) ^ np.uint32(0x80 * EACH_BYTE), blocks[:, :2])


def _q4_0(blocks: ByteArray) -> Unpacked:
    return Unpacked(bit_fields(blocks[:, 2:], bits=4, run=16), blocks[:, :2])


def _mxfp4(blocks: ByteArray) -> Unpacked:
    return Unpacked(bit_fields(blocks[:, 1:], bits=4, run=16), blocks[:, :1])


def _nvfp4(blocks: ByteArray) -> Unpacked:
    return Unpacked(words(split_nibbles(blocks[:, 1:])), blocks[:, :1])


def _q5_0(blocks: ByteArray) -> Unpacked:
    fifth_bits = words(np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little"))
    return Unpacked(bit_fields(blocks[:, 6:], bits=4, run=16) | fifth_bits << 4, blocks[:, :2])


def _q4_1(blocks: ByteArray) -> Unpacked:
    return Unpacked(_q4_0(blocks[:, 2:]).codes, blocks[:, :4] ^ _SECOND_SIGN)


def _q5_1(blocks: ByteArray) -> Unpacked:
    return Unpacked(_q5_0(blocks[:, 2:]).codes, blocks[:, :4] ^ _SECOND_SIGN)


def _write_added_minimums(blocks: ByteArray, halves: ByteArray) -> None:
    blocks[:, :4] = halves ^ _SECOND_SIGN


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
    high = (words(blocks[:, :4]) >> (16 + 2 * index)) & 3
    low = (words(blocks[:, 4:8]) >> (4 * index)) & 15
    multipliers = ((low | high << 4) - 32).astype(np.uint8)
    return Unpacked(bit_fields(blocks[:, 8:], bits=4, run=16), blocks[:, :2], multipliers)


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
    WeightType.Q5_1: Scheme(
        unpack=_q5_1, write_halves=_write_added_minimums, bits=5, has_minimums=True
    ),
    WeightType.Q4_1: Scheme(
        unpack=_q4_1, write_halves=_write_added_minimums, bits=4, has_minimums=True
    ),
    **LOW_BIT_SCHEMES,
}
