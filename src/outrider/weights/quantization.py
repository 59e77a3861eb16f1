"""Chooses the type that a weight runs as, and converts it from the type that it is stored in."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from gguf import GGMLQuantizationType, quants

from outrider.api.config import Quantization
from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import Role, WeightType
from outrider.weights.widening import q6_k_of_floats, q6_k_of_q3_k

Use = Literal["target", "draft", "head"]

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)
NATIVE_TYPES = (*SCHEMES, *FLOAT_TYPES)  # The CPU back end has kernels for these.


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
    is_under_four_bits = 8 * stored.block_bytes < 4 * stored.block_size
    if quantization == "none" or role == "sensitive":
        preferred = [stored]
    elif is_under_four_bits and WeightType.Q6_K in native:
        preferred = [WeightType.Q4_0 if drafting or quantization == "q4_0" else WeightType.Q6_K]
    elif drafting and not (stored in SCHEMES and SCHEMES[stored].bits <= 5):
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
    with np.errstate(all="ignore"):
        return quants.dequantize(rows, GGMLQuantizationType[stored.name])


def convert(rows: ByteArray, stored: WeightType, running: WeightType) -> ByteArray:
    """Requantize rows of whole blocks. NaN and infinity survive, in the blocks' scales."""
    if stored == running:
        return rows
    if (stored, running) == (WeightType.Q3_K, WeightType.Q6_K):
        return q6_k_of_q3_k(rows)
    floats = decode(rows, stored)
    with np.errstate(all="ignore"):
        if running == WeightType.Q6_K:
            return q6_k_of_floats(floats)
        return quants.quantize(floats, GGMLQuantizationType[running.name]).view(np.uint8)
