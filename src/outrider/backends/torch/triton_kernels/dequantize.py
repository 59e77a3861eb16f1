"""Turns one stretch of a tile's quantized weights into floats. `planes` describes their layout.

Two codes go through each step side by side, in the halves of a word, as a tensor core takes them.
Triton sees through these shapes, and for compute capability 9.0 moves no weight between threads
unless it comes from a codebook. An index from `tl.arange` in a code's arithmetic can spoil that.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from outrider.backends.torch import planes as layout
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import WeightType

BAND, STRETCH = tl.constexpr(layout.BAND), tl.constexpr(layout.STRETCH)
BOTH_HALVES = tl.constexpr(0x10001)
# Weights in bfloat16 are this many times too small, so that no scale overflows in `_affine`.
UNIT = tl.constexpr(2.0**32)
FMA_BF16, FMA_F16 = (tl.constexpr(f"fma.rn.{kind}x2 $0, $1, $2, $3;") for kind in ("bf16", "f16"))
LEVELS = tl.constexpr(layout.packed_levels(SCHEMES[WeightType.IQ4_NL].levels))


@triton.jit
def dequantized(
    planes: tl.tuple,
    rows: tl.tensor,
    stretch: tl.tensor,
    stretches: tl.tensor,
    coding: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the weights, divided by `unit_of` them."""
    blocks: tl.constexpr = STRETCH // coding.block
    places = place_of(rows, stretch, stretches)
    codes = _codes(planes, places, coding)
    scale, minimum = _scales(planes, rows, stretch, stretches, coding)
    zeros = tl.zeros_like(scale)
    if coding.codes == "e2m1":  # MXFP4's scales leave no room for the factor.
        factor: tl.constexpr = 2.0**126 / UNIT if dtype == tl.bfloat16 else 2.0**14
        values = _fma(_widened(codes, 4, 1, dtype), zeros + factor, zeros)
        weights = _fma(values, scale, zeros)
    elif coding.codes == "e4m3":  # This needs none of the FP8 instructions, which old cards lack.
        scale *= 2.0**120 / UNIT if dtype == tl.bfloat16 else 2.0**8
        weights = _fma(_widened(codes, 8, 3, dtype), scale, zeros)
    elif coding.codes == "level":
        weights = _affine(_level(codes) | _level(codes >> 16) << 16, scale, scale * -128, dtype)
    elif coding.has_zero_points:  # The difference is exact, where `scale * zero_point` is not.
        zero_points = (_fields(planes.zero_points, places, blocks, 8) & 255).to(tl.float32)
        values = _affine(codes, zeros + 1, -zero_points, dtype)
        weights = _fma(values, scale, zeros)
    else:
        offset = -minimum if coding.has_minimums else scale * -coding.zero_point
        weights = _affine(codes, scale, offset, dtype)
    return weights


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
def _codes(planes: tl.tuple, places: tl.tensor, coding: tl.constexpr) -> tl.tensor:
    """Return two weights' codes in each word. For indices, those are the bytes that they name."""
    count: tl.constexpr = STRETCH // coding.run
    codes = _pairs(planes.low, places, count, coding.low_bits, coding.threads)
    if planes.high is not None:
        high = _pairs(planes.high, places, count, coding.high_bits, coding.threads)
        codes |= high << coding.low_bits
    if planes.codebook is not None:
        indices = tl.interleave(codes, codes >> 16) & (1 << coding.bits) - 1
        codes = _shifted(_looked_up(planes.codebook, indices, coding.run), 2, 8) & 255 * BOTH_HALVES
    if planes.signs is not None:
        codes |= _pairs(planes.signs, places, STRETCH, 1, coding.threads) << 15
    return codes


@triton.jit
def _scales(
    planes: tl.tuple,
    rows: tl.tensor,
    stretch: tl.tensor,
    stretches: tl.tensor,
    coding: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Return each block's scale, and its minimum, which is meaningless if the type has none."""
    blocks: tl.constexpr = STRETCH // coding.block
    kind: tl.constexpr = planes.scales.dtype.element_ty
    bits: tl.constexpr = kind.primitive_bitwidth * (1 + coding.has_minimums)
    fields = _fields(planes.scales, place_of(rows, stretch, stretches), blocks, bits)
    minimum = _half(fields >> 16)
    if kind == tl.int8:
        superblocks = place_of(rows, stretch // 2, stretches // 2)
        halves = _fields(planes.superscales, superblocks, blocks, 0)
        scale = fields.to(tl.int8).to(tl.float32) * (_half(halves) * coding.unit)
        minimum = (fields >> 8).to(tl.int8).to(tl.float32) * _half(halves >> 16)
    elif kind == tl.float16:
        scale = _half(fields)
    elif kind != tl.uint8:  # A bfloat16 is the top of a float32.
        scale = (fields << 32 - bits).to(tl.float32, bitcast=True)
    elif coding.has_global_scales:  # NVFP4's E4M3, which as a half float is 256 times too small
        scale = _half((fields & 127) << 7) * 256
    else:  # MXFP4's exponent
        scale = tl.maximum((fields & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale, minimum


@triton.jit
def _looked_up(codebook: tl.tensor, indices: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Return the words of the codebook's rows, which have a byte for each weight of a run."""
    rows = codebook.to(tl.pointer_type(tl.int64 if run == 8 else tl.int32)) + indices
    if tl.constexpr(cuda_capability_geq(8)):  # `tl.load` would go by way of shared memory
        code: tl.constexpr = f"ld.global.nc.b{8 * run} $0, [$1];"
        registers: tl.constexpr = "=l,l" if run == 8 else "=r,l"
        words = tl.inline_asm_elementwise(code, registers, [rows], rows.dtype.element_ty, True, 1)
    else:
        words = tl.load(rows)
    if run == 8:
        words = tl.interleave(words.to(tl.int32), (words >> 32).to(tl.int32))
    return words


@triton.jit
def _pairs(
    plane: tl.tensor,
    places: tl.tensor,
    count: tl.constexpr,
    bits: tl.constexpr,
    threads: tl.constexpr,
) -> tl.tensor:
    """Return `count` fields in the order of their inputs, one in each half of a word."""
    width: tl.constexpr = places.shape[0]
    pairs = _loaded(plane, places, count * bits // 32, count // 2, bits)
    by_thread = tl.reshape(pairs, width, threads, count // 2 // threads)
    pairs = tl.reshape(tl.permute(by_thread, 0, 2, 1), width, count // 2)
    return pairs & ((1 << bits) - 1) * BOTH_HALVES


@triton.jit
def _fields(
    plane: tl.tensor, places: tl.tensor, count: tl.constexpr, bits: tl.constexpr
) -> tl.tensor:
    """Return `count` words that each begin with a field. With 0 `bits`, they are all one word."""
    return _loaded(plane, places, count * bits // 32 if count * bits > 32 else 1, count, bits)


@triton.jit
def _loaded(
    plane: tl.tensor, places: tl.tensor, size: tl.constexpr, count: tl.constexpr, bits: tl.constexpr
) -> tl.tensor:
    """Load `size` words for each row, and make `count` of them as `_shifted` does."""
    first = plane.to(tl.pointer_type(tl.int32)) + places * size
    if size > 1:
        words = tl.load(first + tl.arange(0, size))
    else:  # A lone word is loaded twice, since Triton has every thread repeat a smaller load.
        words = tl.load(first + tl.arange(0, 2) % 1)
        if count == 1:
            words = tl.split(words)[0][:, None]
        elif bits > 0:
            words >>= tl.arange(0, 2) * (count // 2 * bits)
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
    """Return `code * scale + offset` for each block, with no conversion from integer to float.

    A code is a byte, and may have a sign in the top bit of its half.
    """
    if dtype == tl.bfloat16:  # Read as one, a byte is its own value times 2 ** -133.
        values = _apart(codes, dtype)
        scale, offset = scale * (2.0**133 / UNIT), offset * (1 / UNIT)
    else:  # A byte fits in the low bits of the half float 1024.
        shifted = codes | 0x6400 * BOTH_HALVES
        zeros = shifted & ~(255 * BOTH_HALVES)
        values = (_apart(shifted, tl.float16) - _apart(zeros, tl.float16)).to(dtype)
    return _fma(values, scale, offset)


@triton.jit
def _fma(values: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return `value * scale + offset`, where the last two are each block's."""
    dtype: tl.constexpr = values.dtype
    values = tl.reshape(values, scale.shape[0], scale.shape[1], STRETCH // scale.shape[1])
    scale = tl.broadcast_to(scale.to(dtype)[:, :, None], values.shape)
    offset = tl.broadcast_to(offset.to(dtype)[:, :, None], values.shape)
    if tl.constexpr(cuda_capability_geq(8)) and dtype != tl.float32:  # `tl.fma` takes one by one
        code: tl.constexpr = FMA_BF16 if dtype == tl.bfloat16 else FMA_F16
        operands = values, scale, offset
        values = tl.inline_asm_elementwise(code, "=r,r,r,r", operands, values.dtype, True, pack=2)
    else:
        values = (values.to(tl.float32) * scale + offset).to(dtype)
    return tl.reshape(values, scale.shape[0], STRETCH)


@triton.jit
def _widened(
    codes: tl.tensor, bits: tl.constexpr, mantissa_bits: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Move small floats into floats of 16 bits, where they only have too small an exponent."""
    half: tl.constexpr = dtype if dtype == tl.bfloat16 else tl.float16
    sign: tl.constexpr = 1 << bits - 1
    sizes = (codes & (sign - 1) * BOTH_HALVES) << half.fp_mantissa_width - mantissa_bits
    return _apart((codes & sign * BOTH_HALVES) << 16 - bits | sizes, half).to(dtype)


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
