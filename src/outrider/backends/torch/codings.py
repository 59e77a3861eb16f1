"""What the planes of each quantized type hold, for the code that fills them and the kernels."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from outrider.weights.blocks import SCHEMES
from outrider.weights.scaled_blocks import SCALED_SCHEMES, ScaledScheme
from outrider.weights.scheme import Scheme
from outrider.weights.types import WeightType

# For a codebook without signs. It is a power of two, so its product with a scale is exact.
_CODEBOOK_ZERO_POINT = 128


@dataclass(frozen=True, kw_only=True)
class Coding:
    """A format in which a weight is `scale * (value - zero_point) - minimum`.

    Attributes:
        codes: What a code is. A level is one of IQ4_NL's, and an index names a codebook's row.
        run: The weights that one code stands for.
        block: The weights that share a scale, and a minimum or a zero point.
        scale_type: Signed bytes multiply a superblock's half float. Unsigned ones are MXFP4's
            exponents, or with global scales NVFP4's E4M3.
        has_zero_points: Each block has its own, in place of `zero_point`.
        unit: A power of two that multiplies every superblock's half float.
    """

    codes: Literal["integer", "level", "e2m1", "e4m3", "index"]
    bits: int
    run: int = 1
    block: int
    scale_type: torch.dtype
    zero_point: int = 0
    has_zero_points: bool = False
    has_minimums: bool = False
    has_signs: bool = False
    has_global_scales: bool = False
    unit: float = 1.0

    @property
    def low_bits(self) -> int:
        """Return how many of a code's bits lie in the low plane. Words hold whole fields."""
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        """Return the size of the high plane's fields, which fill a word for 128 weights or more."""
        return max(self.bits - self.low_bits, self.run // 4) if self.bits > self.low_bits else 0

    @property
    def threads(self) -> int:
        """Return the number of a tensor core's threads that pairs of codes are dealt out to."""
        return 4 if self.run == 1 else 1


def _of_gguf(scheme: Scheme) -> Coding:
    is_fp4 = scheme.has_exponents or scheme.has_global_scales
    coding = Coding(
        codes="e2m1" if is_fp4 else "level" if scheme.levels else "integer",
        bits=scheme.bits,
        block=scheme.block,
        scale_type=torch.uint8 if is_fp4 else torch.int8 if scheme.nested else torch.float16,
        zero_point=scheme.zero_point,
        has_minimums=scheme.has_minimums,
        has_signs=scheme.has_signs,
        has_global_scales=scheme.has_global_scales,
        unit=scheme.unit,
    )
    if not scheme.codebook:
        return coding
    entries, run = scheme.codebook().shape
    zero_point = 0 if scheme.has_signs else _CODEBOOK_ZERO_POINT
    bits = (entries - 1).bit_length()
    return replace(coding, codes="index", bits=bits, run=run, zero_point=zero_point)


def _of_safetensors(scheme: ScaledScheme, block: int) -> Coding:
    is_symmetric = not (scheme.is_float or scheme.has_zero_points)
    return Coding(
        codes="e4m3" if scheme.is_float else "integer",
        bits=scheme.bits,
        block=block,
        scale_type=torch.float32 if scheme.scale_bytes == 4 else torch.bfloat16,
        zero_point=is_symmetric << scheme.bits - 1,
        has_zero_points=scheme.has_zero_points,
    )


CODINGS: dict[WeightType, Coding] = {
    **{kind: _of_gguf(scheme) for kind, scheme in SCHEMES.items()},
    **{kind: _of_safetensors(scheme, kind.block_size) for kind, scheme in SCALED_SCHEMES.items()},
}
