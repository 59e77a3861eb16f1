"""Which type a tensor runs in, and how it gets there from the type it is stored in."""

from functools import cache
from typing import Literal

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from outrider.api.config import Quantization
from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import Role
from outrider.weights.widening import q6_k_of_floats, q6_k_of_q3_k

Use = Literal["target", "draft", "head"]

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
NATIVE_TYPES: tuple[Type, ...] = (*SCHEMES, *FLOAT_TYPES)
_UNDER_FOUR_BITS = ("Q2_K", "Q3_K", "IQ1", "IQ2", "IQ3", "TQ1", "TQ2")


def running_type(
    stored: Type, quantization: Quantization | None, role: Role, drafting: bool = False
) -> Type:
    """Floats are quantized on request. Only in a draft does a type with kernels become coarser."""
    if quantization == "none" or role == "sensitive":
        return stored if stored in NATIVE_TYPES else Type.F32
    if stored.name.startswith(_UNDER_FOUR_BITS):
        return Type.Q4_0 if drafting or quantization == "q4_0" else Type.Q6_K
    # A draft only guesses. Five bits save a third of its time, and four lose too many guesses.
    if drafting and not (stored in SCHEMES and SCHEMES[stored].bits <= 5):
        return Type.Q5_0
    if stored in FLOAT_TYPES and quantization:
        return Type.Q4_0 if quantization == "q4_0" and role != "output" else Type.Q8_0
    return stored if stored in NATIVE_TYPES else Type.Q8_0


@cache
def can_decode(stored: Type) -> bool:
    try:
        decode(np.zeros(quants.quant_shape_to_byte_shape((1, 256), stored), np.uint8), stored)
    except NotImplementedError:
        return False
    return True


def decode(rows: ByteArray, stored: Type) -> FloatArray:
    if stored == Type.BF16:  # the library's own way is several times slower
        return (rows.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(all="ignore"):
        return quants.dequantize(rows, stored)


def convert(rows: ByteArray, stored: Type, running: Type) -> ByteArray:
    """Rows of whole blocks in another type. NaN and infinity survive, in the blocks' scales."""
    if stored == running:
        return rows
    if (stored, running) == (Type.Q3_K, Type.Q6_K):
        return q6_k_of_q3_k(rows)
    with np.errstate(all="ignore"):
        if running == Type.Q6_K:
            return q6_k_of_floats(decode(rows, stored))
        return quants.quantize(decode(rows, stored), running).view(np.uint8)
