"""Rewrites the types under four bits, which have no kernels, as Q6_K.

Q6_K has a scale for every 16 weights, as they do at most, so it loses nothing of Q3_K and next to
nothing of the others. Rounded to Q4_0, they would give worse text than their files hold.
"""

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.blocks import SUPERBLOCK, bit_fields
from outrider.weights.types import WeightType

_BLOCK, _ZERO_POINT, _LARGEST_CODE, _LARGEST_MULTIPLIER = 16, 32, 31, 127


def q6_k_of_q3_k(rows: ByteArray) -> ByteArray:
    """Convert without loss: only the codes and the multipliers get more bits."""
    blocks = rows.reshape(-1, WeightType.Q3_K.block_bytes)
    codes = bit_fields(blocks[:, 32:96], 2, run=32) | bit_fields(blocks[:, :32], 1, run=32) << 2
    scales = bit_fields(blocks[:, 96:104], 4, run=8) | bit_fields(blocks[:, 104:108], 2, run=4) << 4
    return _q6_k(codes.view(np.int8) - 4, scales.view(np.int8) - 32, blocks[:, 108:], len(rows))


def q6_k_of_floats(rows: FloatArray) -> ByteArray:
    blocks = rows.reshape(-1, SUPERBLOCK // _BLOCK, _BLOCK)
    steps = np.abs(blocks).max(axis=2) / _LARGEST_CODE
    # Rounded up, since a half float this small is coarse, and one too low would clip weights.
    nearest = (steps.max(axis=1, keepdims=True) / _LARGEST_MULTIPLIER).astype(np.float16)
    halves = np.nextafter(nearest, np.float16(np.inf))
    multipliers = np.ceil(steps / halves).clip(1, _LARGEST_MULTIPLIER)
    codes = np.rint(blocks / (multipliers * halves)[:, :, None])
    return _q6_k(
        codes.astype(np.int8), multipliers.astype(np.int8), halves.view(np.uint8), len(rows)
    )


def _q6_k(
    codes: NDArray[np.int8], multipliers: NDArray[np.int8], halves: ByteArray, rows: int
) -> ByteArray:
    """Pack Q6_K: each half superblock has 64 bytes of low code bits, and 32 of the top two."""
    a, b, c, d = (codes + _ZERO_POINT).view(np.uint8).reshape(-1, 4, 32).transpose(1, 0, 2)
    low = np.hstack([a & 15 | c << 4, b & 15 | d << 4])
    high = a >> 4 | b >> 4 << 2 | c >> 4 << 4 | d >> 4 << 6
    parts = low, high, multipliers.view(np.uint8), halves
    return np.hstack([part.reshape(len(halves), -1) for part in parts]).reshape(rows, -1)
