"""Turns one stretch of a tile's quantized weights into floats. `planes` describes their layout.

Two codes go through each step side by side, in the halves of a word, as a tensor core takes them.
Triton sees through these shapes and moves no number between threads, provided that no `tl.arange`
enters the arithmetic.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from outrider.backends.torch import planes
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import WeightType

BAND, STRETCH = tl.constexpr(planes.BAND), tl.constexpr(planes.STRETCH)
BOTH_HALVES = tl.constexpr(0x10001)
# Weights in bfloat16 are this many times too small, so that no scale overflows in `_affine`.
UNIT = tl.constexpr(2.0**32)
FMA_BF16, FMA_F16 = (tl.constexpr(f"fma.rn.{kind}x2 $0, $1, $2, $3;") for kind in ("bf16", "f16"))
LEVELS = tl.constexpr(planes.packed_levels(SCHEMES[WeightType.IQ4_NL].levels))


@triton.jit
def dequantized(
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    superscales: tl.tensor,
    rows: tl.tensor,
    stretch: tl.tensor,
    stretches: tl.tensor,
    bits: tl.constexpr,
    zero_point: tl.constexpr,
    block: tl.constexpr,
    has_minimums: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the weights, divided by `unit_of` them. With no `zero_point`, codes name levels."""
    width: tl.constexpr = rows.shape[0]
    blocks: tl.constexpr = STRETCH // block
    places = place_of(rows, stretch, stretches)
    low_bits: tl.constexpr = 8 if bits == 8 else 4
    codes = _pairs(low, places, low_bits) & ((1 << low_bits) - 1) * BOTH_HALVES
    if high is not None:
        codes |= _pairs(high, places, bits - 4) << 4 & ((1 << bits) - 16) * BOTH_HALVES
    scale_bits: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth * (1 + has_minimums)
    fields = _fields(scales, places, blocks, scale_bits)

    if scales.dtype.element_ty == tl.uint8:
        if superscales is None:  # MXFP4's exponent
            scale = tl.maximum((fields & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
        else:  # NVFP4's E4M3, which as a half float is 256 times too small
            scale = _half((fields & 127) << 7) * 256
        weights = tl.reshape(_fp4(codes, dtype), width, blocks, block) * scale.to(dtype)[:, :, None]
    else:
        if superscales is None:
            scale = _half(fields)
        else:
            superblocks = place_of(rows, stretch // 2, stretches // 2)
            halves = _fields(superscales, superblocks, blocks, 0)
            scale = fields.to(tl.int8).to(tl.float32) * _half(halves)
        if has_minimums:
            offset = (fields >> 8).to(tl.int8).to(tl.float32) * -_half(halves >> 16)
        elif zero_point is None:
            codes, offset = _level(codes) | _level(codes >> 16) << 16, scale * -128
        else:
            offset = scale * -zero_point
        weights = _affine(codes, scale, offset, dtype)
    return tl.reshape(weights, width, STRETCH)


@triton.jit
def unit_of(superscales: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the factor that `dequantized` leaves out, for the matmul to apply to its sums.

    That includes NVFP4's global scale, since without it a weight is exact in 16 bits.
    """
    unit = UNIT if dtype == tl.bfloat16 else 1.0
    if superscales is not None:  # noqa: SIM102, since Triton would evaluate both conditions
        if superscales.dtype.element_ty == tl.float32:
            unit *= tl.div_rn(tl.load(superscales + 2 * rows), tl.load(superscales + 2 * rows + 1))
    return unit


@triton.jit
def place_of(rows: tl.tensor, stretch: tl.tensor, stretches: tl.tensor) -> tl.tensor:
    return (rows // BAND * stretches * BAND + rows % BAND) + stretch * BAND


@triton.jit
def _pairs(plane: tl.tensor, places: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Return words whose halves begin with two fields, in the order of their inputs."""
    width: tl.constexpr = places.shape[0]
    words = tl.load(plane + places * (4 * bits) + tl.arange(0, 4 * bits))
    by_thread = tl.reshape(_shifted(words, 16 // bits, bits), width, 4, 16)
    return tl.reshape(tl.permute(by_thread, 0, 2, 1), width, STRETCH // 2)


@triton.jit
def _fields(
    plane: tl.tensor, places: tl.tensor, count: tl.constexpr, bits: tl.constexpr
) -> tl.tensor:
    """Return `count` words that each begin with a field. With 0 `bits`, they are all one word.

    A lone word is loaded twice, since Triton has every thread repeat a load that is smaller.
    """
    size: tl.constexpr = 2 if count * bits > 32 else 1
    words = plane.to(tl.pointer_type(tl.int32)) + places * size + tl.arange(0, 2) % size
    words = tl.load(words)
    if size == 1 and bits > 0:
        words = tl.split(words)[0][:, None]
    return _shifted(words, count // words.shape[1], bits)


@triton.jit
def _shifted(words: tl.tensor, count: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Repeat each word `count` times, each `bits` further down than the last."""
    for level in tl.static_range(1, 5):
        if count >> level:
            words = tl.interleave(words, words >> (count >> level) * bits)
    return words


@triton.jit
def _affine(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Return `code * scale + offset` for each block, with no conversion from integer to float."""
    if dtype == tl.bfloat16:  # Read as one, a byte is its own value times 2 ** -133.
        values = _apart(codes, dtype)
        scale, offset = scale * (2.0**133 / UNIT), offset * (1 / UNIT)
    else:  # A byte fits in the low bits of the half float 1024.
        values = (_apart(codes | 0x6400 * BOTH_HALVES, tl.float16) - 1024).to(dtype)
    values = tl.reshape(values, scale.shape[0], scale.shape[1], STRETCH // scale.shape[1])
    scale = tl.broadcast_to(scale.to(dtype)[:, :, None], values.shape)
    offset = tl.broadcast_to(offset.to(dtype)[:, :, None], values.shape)
    if tl.constexpr(cuda_capability_geq(8)) and dtype != tl.float32:  # `tl.fma` takes one by one
        code: tl.constexpr = FMA_BF16 if dtype == tl.bfloat16 else FMA_F16
        operands = values, scale, offset
        values = tl.inline_asm_elementwise(code, "=r,r,r,r", operands, values.dtype, True, pack=2)
    else:
        values = (values.to(tl.float32) * scale + offset).to(dtype)
    return values


@triton.jit
def _fp4(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A code is a float of four bits. Moved into a wider one, it only has too small an exponent."""
    signs, sizes = (codes & 8 * BOTH_HALVES) << 12, codes & 7 * BOTH_HALVES
    if dtype == tl.bfloat16:
        values = _apart(signs | sizes << 6, dtype) * tl.full((), 2.0**126 / UNIT, dtype)
    else:
        values = _apart(signs | sizes << 9, tl.float16) * 2.0**14
    return values.to(dtype)


@triton.jit
def _level(codes: tl.tensor) -> tl.tensor:
    """Return the level of each word's lowest code, plus 128."""
    levels = tl.where(codes & 8 == 0, LEVELS[0], LEVELS[1]) >> 8 * (codes & 7)
    return levels.to(tl.int32) & 255 ^ 128


@triton.jit
def _apart(pairs: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(half, bitcast=True)


@triton.jit
def _half(fields: tl.tensor) -> tl.tensor:
    return fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
