"""Which type a tensor runs in, and how it gets there from the type it is stored in."""

from collections.abc import Collection

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from outrider.core.arrays import ByteArray, FloatArray
from outrider.core.config import Quantization

BLOCK = 32
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
# Q4_1, Q4_K and the IQ4 types also take four bits, but place them better than Q4_0 can.
_COARSER_THAN_Q4_0 = ("Q2_K", "Q3_K", "IQ1", "IQ2", "IQ3", "TQ1", "TQ2")


def running_type(stored: Type, quantization: Quantization | None, is_output_head: bool) -> Type:
    """Floats are quantized on request. Quantized tensors never become coarser."""
    if stored in FLOAT_TYPES:
        if quantization == "q4_0" and not is_output_head:
            return Type.Q4_0
        return Type.Q8_0 if quantization in ("q4_0", "q8_0") else stored
    if stored in (Type.Q4_0, Type.Q5_0, Type.Q8_0):
        return stored
    if quantization == "none":
        return Type.F32
    return Type.Q4_0 if stored.name.startswith(_COARSER_THAN_Q4_0) else Type.Q8_0


def drafting_type(stored: Type) -> Type:
    """A draft only guesses. Five bits save a third of its time, and four lose too many guesses."""
    coarse = stored == Type.Q4_0 or stored.name.startswith(_COARSER_THAN_Q4_0)
    return Type.Q4_0 if coarse else Type.Q5_0


def common_type(types: Collection[Type]) -> Type:
    """The smallest type that holds all of these without loss."""
    if len(set(types)) == 1:
        return next(iter(types))
    if any(kind in FLOAT_TYPES for kind in types):
        return Type.F32
    return Type.Q8_0 if Type.Q8_0 in types else Type.Q5_0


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
    if (stored, running) == (Type.Q4_0, Type.Q5_0):
        return _add_fifth_bits(rows)
    if stored in (Type.Q4_0, Type.Q5_0) and running == Type.Q8_0:
        return _widen_codes(rows, stored)
    with np.errstate(all="ignore"):
        return quants.quantize(decode(rows, stored), running).view(np.uint8)


def _widen_codes(rows: ByteArray, stored: Type) -> ByteArray:
    """The same scales and the same whole numbers, as Q8_0."""
    blocks = rows.reshape(-1, GGML_QUANT_SIZES[stored][1])
    unscaled = blocks.copy()
    unscaled[:, :2] = np.ones(1, np.float16).view(np.uint8)
    codes = decode(unscaled, stored).astype(np.int8).view(np.uint8)
    return np.hstack([blocks[:, :2], codes]).reshape(len(rows), -1)


def _add_fifth_bits(rows: ByteArray) -> ByteArray:
    """The zero point moves from 8 to 16, so a code's top bit moves up and leaves its opposite."""
    blocks = rows.reshape(-1, GGML_QUANT_SIZES[Type.Q4_0][1])
    scales, nibbles = blocks[:, :2], blocks[:, 2:]
    tops = np.packbits(np.hstack([nibbles & 0x08, nibbles & 0x80]), axis=1, bitorder="little")
    return np.hstack([scales, tops, nibbles ^ 0x88]).reshape(len(rows), -1)
