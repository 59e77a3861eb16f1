"""The types that hold quantized safetensors without rounding: integers or FP8, scaled by groups.

A weight is `(code - zero_point) * scale`, or `e4m3(code) * scale`, in float32. A block is one group
of a row: its codes, its scale, and then its zero point as a byte, if the type stores one. Where a
byte holds two codes, the low nibble is the earlier input. A file's larger groups repeat their
scale, so every row stands alone, and can be cut out or fused with another matrix's.
"""

from typing import NamedTuple

import numpy as np

from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.types import WeightType


class ScaledScheme(NamedTuple):
    """What a block holds. Integers without stored zero points count from the middle code."""

    bits: int
    is_float: bool = False
    has_zero_points: bool = False
    scale_bytes: int = 4  # The top bytes of a float32, so two make a bfloat16.


class ScaledRows(NamedTuple):
    """Some rows' numbers. The axes are row and block, and for the codes a third within a block."""

    codes: ByteArray  # One to a byte, and unsigned.
    scales: FloatArray
    zero_points: ByteArray  # FP8's are all zero.


_INT4, _INT8 = (ScaledScheme(bits, has_zero_points=True) for bits in (4, 8))
_FP8 = ScaledScheme(8, is_float=True)
SCALED_SCHEMES = {
    WeightType.INT4_BF16: ScaledScheme(4, scale_bytes=2),
    WeightType.INT4_G32: _INT4,
    WeightType.INT4_G128: _INT4,
    WeightType.INT8_G32: _INT8,
    WeightType.INT8_G128: _INT8,
    WeightType.FP8_G32: _FP8,
    WeightType.FP8_G128: _FP8,
}


def _e4m3_values() -> FloatArray:
    codes = np.arange(256, dtype=np.uint16)
    # With its bits in a half float's places, an E4M3 is 256 times too small.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values)


E4M3_VALUES = _e4m3_values()


def unpack_scaled(rows: ByteArray, kind: WeightType) -> ScaledRows:
    scheme, blocks = SCALED_SCHEMES[kind], rows.reshape(len(rows), -1, kind.block_bytes)
    code_bytes = kind.block_size * scheme.bits // 8
    codes = (
        split_nibbles(blocks[..., :code_bytes]) if scheme.bits == 4 else blocks[..., :code_bytes]
    )
    scales = np.zeros((*blocks.shape[:2], 4), np.uint8)
    scales[..., -scheme.scale_bytes :] = blocks[..., code_bytes : code_bytes + scheme.scale_bytes]
    if scheme.has_zero_points:
        zero_points = blocks[..., -1]
    else:
        middle = 0 if scheme.is_float else 1 << scheme.bits - 1
        zero_points = np.full(blocks.shape[:2], middle, np.uint8)
    return ScaledRows(codes.copy(), scales.view(np.float32)[..., 0], zero_points.copy())


def pack_scaled(numbers: ScaledRows, kind: WeightType) -> ByteArray:
    """Make rows of a type that can hold these scales and zero points."""
    scheme, (codes, scales, zero_points) = SCALED_SCHEMES[kind], numbers
    fields: list[ByteArray] = [
        codes[..., ::2] | codes[..., 1::2] << np.uint8(4) if scheme.bits == 4 else codes,
        np.ascontiguousarray(scales)[..., None].view(np.uint8)[..., -scheme.scale_bytes :],
        *[zero_points[..., None]] * scheme.has_zero_points,
    ]
    return np.concatenate(fields, axis=2).reshape(len(codes), -1)


def decode_scaled(rows: ByteArray, kind: WeightType) -> FloatArray:
    """Dequantize rows of whole blocks, which may have any leading axes."""
    codes, scales, zero_points = unpack_scaled(rows.reshape(-1, rows.shape[-1]), kind)
    if SCALED_SCHEMES[kind].is_float:
        levels = E4M3_VALUES[codes]
    else:
        levels = codes.astype(np.float32) - zero_points[..., None]
    with np.errstate(all="ignore"):
        weights: FloatArray = levels * scales[..., None]
    return weights.reshape(*rows.shape[:-1], -1)


def transpose_fp8(rows: ByteArray, kind: WeightType) -> ByteArray | None:
    """Transpose a matrix of FP8 if square blocks share its scales, or else return None."""
    codes, scales, _ = unpack_scaled(rows, kind)
    side, per_block = kind.block_size, scales[:: kind.block_size]
    if (scales != per_block.repeat(side, axis=0)).any():
        return None
    columns = codes.reshape(len(rows), -1).T.reshape(-1, len(per_block), side)
    return pack_scaled(ScaledRows(columns, per_block.T.repeat(side, axis=0), columns[..., 0]), kind)


def split_nibbles(data: ByteArray) -> ByteArray:
    """Give each nibble a byte along the last axis, the low one first."""
    pairs = np.ascontiguousarray(data).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
