"""Chooses the type that a weight runs as, and converts it from the type that it is stored in."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from outrider.api.config import Quantization
from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, unpack
from outrider.weights.scaled_blocks import SCALED_SCHEMES, decode_scaled
from outrider.weights.scheme import bit_fields
from outrider.weights.types import Role, WeightType

Use = Literal["target", "draft", "head"]

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)
NATIVE_TYPES = (*SCHEMES, *FLOAT_TYPES)  # Every back end has kernels for these.
_BLOCK, _ZERO_POINT, _LARGEST_CODE, _LARGEST_MULTIPLIER = 16, 32, 31, 127  # Q6_K's


def running_type(
    stored: WeightType,
    quantization: Quantization | None,
    role: Role,
    drafting: bool = False,
    native: Collection[WeightType] = NATIVE_TYPES,
) -> WeightType:
    """Return the type that a matrix runs as, among the `native` ones that have kernels for it.

    Floats are quantized on request. A quantized type that has kernels is kept, except in a draft.
    Where none of the preferred types is native, the matrix runs as floats.
    """
    scheme = SCHEMES.get(stored) or SCALED_SCHEMES.get(stored)
    is_under_four_bits = 8 * stored.block_bytes < 4 * stored.block_size
    if quantization == "none" or role == "sensitive":
        preferred = [stored]
    elif is_under_four_bits and WeightType.Q6_K in native:
        preferred = [WeightType.Q4_0 if drafting or quantization == "q4_0" else WeightType.Q6_K]
    elif drafting and not (scheme and scheme.bits <= 5 and stored in native):
        # Five bits save a third of a draft's time, and with four too many drafts are rejected.
        preferred = [WeightType.Q5_0]
    elif stored not in FLOAT_TYPES:
        preferred = [stored, WeightType.Q8_0]
    elif quantization == "q4_0" and role != "output":
        preferred = [WeightType.Q4_0]
    else:
        preferred = [WeightType.Q8_0 if quantization else stored]
    return next(kind for kind in (*preferred, *FLOAT_TYPES) if kind in native)


def decode(rows: ByteArray, stored: WeightType) -> FloatArray:
    """Dequantize rows of whole blocks to float32."""
    if stored == WeightType.BF16:  # The gguf package's own way is several times slower.
        return (rows.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    if stored in SCALED_SCHEMES:
        return decode_scaled(rows, stored)
    if stored == WeightType.NVFP4:
        return _floats_of_nvfp4(rows.reshape(-1, rows.shape[-1])).reshape(*rows.shape[:-1], -1)
    with np.errstate(all="ignore"):
        return quants.dequantize(rows, GGMLQuantizationType[stored.name])


def convert(rows: ByteArray, stored: WeightType, running: WeightType) -> ByteArray:
    """Requantize rows of whole blocks. NaN and infinity survive, in the blocks' scales."""
    if stored == running:
        return rows
    if (stored, running) == (WeightType.Q3_K, WeightType.Q6_K):
        return _q6_k_of_q3_k(rows)
    floats = decode(rows, stored)
    with np.errstate(all="ignore"):
        if running == WeightType.Q6_K:
            return _q6_k_of_floats(floats)
        return quants.quantize(floats, GGMLQuantizationType[running.name]).view(np.uint8)


def _floats_of_nvfp4(rows: ByteArray) -> FloatArray:
    """Round as the format's writers do: first each block's whole scale, and then each weight."""
    kind = WeightType.NVFP4
    codes, scales, _, global_scales, *_ = unpack(rows, kind)
    assert global_scales is not None
    steps = quants.NVFP4.ue4m3_to_fp32(scales).astype(np.float32).reshape(len(rows), -1)
    steps = steps * global_scales[:, :1] / global_scales[:, 1:]
    levels = np.array(SCHEMES[kind].levels, np.float32)[codes.view(np.uint8)]
    weights: FloatArray = levels * steps.reshape(-1, 1)
    return weights


def _q6_k_of_q3_k(rows: ByteArray) -> ByteArray:
    """Convert without loss: only the codes and the multipliers get more bits."""
    blocks = rows.reshape(-1, WeightType.Q3_K.block_bytes)
    codes = bit_fields(blocks[:, 32:96], 2, run=32) | bit_fields(blocks[:, :32], 1, run=32) << 2
    scales = bit_fields(blocks[:, 96:104], 4, run=8) | bit_fields(blocks[:, 104:108], 2, run=4) << 4
    return _q6_k(codes.view(np.int8) - 4, scales.view(np.int8) - 32, blocks[:, 108:], len(rows))


def _q6_k_of_floats(rows: FloatArray) -> ByteArray:
    """Widen a type under four bits, which has no kernels, and would give worse text as Q4_0.

    Q6_K has a scale for every 16 weights, as those types do at most, so it loses next to nothing.
    """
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
