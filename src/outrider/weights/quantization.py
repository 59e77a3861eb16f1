"""Chooses the type that a weight runs as, and converts it from the type that it is stored in."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from gguf import GGMLQuantizationType, quants

from outrider.api.config import Quantization
from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.blocks import SCHEMES, unpack
from outrider.weights.scaled_blocks import SCALED_SCHEMES, decode_scaled
from outrider.weights.types import Role, WeightType

Use = Literal["target", "draft", "head"]

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)


def running_type(
    stored: WeightType,
    quantization: Quantization | None,
    role: Role,
    drafting: bool = False,
    native: Collection[WeightType] = tuple(WeightType),
) -> WeightType:
    """Return the type that a matrix runs as, among the `native` ones that have kernels for it.

    Floats are quantized on request. A quantized type is kept, except in a draft. Where the
    preferred type is not native, the matrix runs as floats.
    """
    scheme = SCHEMES.get(stored) or SCALED_SCHEMES.get(stored)
    if quantization == "none" or role == "sensitive":
        preferred = stored
    elif drafting and not (scheme and scheme.bits <= 5):
        # Five bits save a third of a draft's time, and with four too many drafts are rejected.
        preferred = WeightType.Q5_0
    elif scheme or not quantization:
        preferred = stored
    else:
        is_small = quantization == "q4_0" and role != "output"
        preferred = WeightType.Q4_0 if is_small else WeightType.Q8_0
    return next(kind for kind in (preferred, *FLOAT_TYPES) if kind in native)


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
    floats = decode(rows, stored)
    with np.errstate(all="ignore"):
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
