"""The types that weights are stored in and run as."""

from enum import Enum
from typing import Literal, Self

# How much rounding a matrix can take. It hurts the "output" matrix more than those of the "body".
# A "sensitive" matrix, such as a router, is small and is never rounded.
Role = Literal["body", "output", "sensitive"]


class WeightType(Enum):
    """A number format that packs `block_size` weights into `block_bytes` bytes.

    A type that GGUF also has goes by GGUF's name, and has the same layout. Only NVFP4 has a
    layout of its own, which `nvfp4` describes, since GGUF's has no place for the global scale.
    The INT and FP8 types hold quantized safetensors, and `scaled_blocks` describes them.
    """

    block_size: int
    block_bytes: int

    def __new__(cls, block_size: int, block_bytes: int) -> Self:
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)  # Types with equal blocks must not become aliases.
        member.block_size, member.block_bytes = block_size, block_bytes
        return member

    F32 = 1, 4
    F16 = 1, 2
    BF16 = 1, 2
    I32 = 1, 4
    I64 = 1, 8

    Q8_0 = 32, 34
    Q5_1 = 32, 24
    Q5_0 = 32, 22
    Q4_1 = 32, 20
    Q4_0 = 32, 18
    IQ4_NL = 32, 18
    MXFP4 = 32, 17
    NVFP4 = 16, 9

    Q6_K = 256, 210
    Q5_K = 256, 176
    Q4_K = 256, 144
    Q3_K = 256, 110
    Q2_K = 256, 84
    IQ4_XS = 256, 136
    IQ3_S = 256, 110
    IQ3_XXS = 256, 98
    IQ2_S = 256, 82
    IQ2_XS = 256, 74
    IQ2_XXS = 256, 66
    IQ1_M = 256, 56
    IQ1_S = 256, 50
    TQ2_0 = 256, 66
    TQ1_0 = 256, 54

    INT4_BF16 = 32, 18
    INT4_G32 = 32, 21
    INT4_G128 = 128, 69
    INT8_G32 = 32, 37
    INT8_G128 = 128, 133
    FP8_G32 = 32, 36
    FP8_G128 = 128, 132

    @property
    def header_bytes(self) -> int:
        """Return the size of what stands before the blocks of each row."""
        return 8 if self == WeightType.NVFP4 else 0

    def bytes_of(self, weights: int) -> int:
        """Return the size of this many weights, which must fill whole blocks."""
        return weights // self.block_size * self.block_bytes
