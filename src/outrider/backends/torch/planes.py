"""How a quantized matrix lies on a device: with the file's own codes and scales, in planes.

A plane's axes are a *band* of 16 outputs, a *stretch* of 128 inputs, the output within the band,
and that output's numbers for the stretch. So what a tile needs for one step lies together.

Codes lie as a tensor core wants them. There, each of four threads holds the inputs `8 i + 2 t` and
`8 i + 2 t + 1` in the halves of its register i. Thread t has words of its own in the plane, whose
two halves list those inputs' fields by i. One shift and one mask then fill a register.

A codebook's index stands for four or eight neighbouring inputs, which no one thread holds. So
indices, their signs and the codebook itself lie as if there were only one thread.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.backends.torch.codings import CODINGS, Coding
from outrider.system.arrays import ByteArray, ceil_div
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, unpack
from outrider.weights.scaled_blocks import SCALED_SCHEMES, unpack_scaled
from outrider.weights.types import WeightType

BAND, STRETCH = 16, 128
_LARGEST_EXPONENT = 252  # of MXFP4. With the next, its largest code would overflow a float.
_LARGEST_SCALE = torch.finfo(torch.float16).max  # The kernels leave no room for a larger one.


class Planes(NamedTuple):
    """A quantized matrix, as its `Coding` describes it.

    Attributes:
        low, high: The codes. Where their size is no power of two, the top bits are in `high`.
        scales: One for each block. A block's minimum follows its scale.
        superscales: A superblock's half floats, always two. In this plane that is a stretch.
            For NVFP4 it is a whole row, with its global scale's multiplier and divisor as float32.
        zero_points: A byte for each block, and always four.
        signs: A bit for each weight.
        codebook: No plane, but a row of bytes for each index, which all of a type's matrices share.
    """

    low: Tensor
    high: Tensor | None
    scales: Tensor
    superscales: Tensor | None
    zero_points: Tensor | None
    signs: Tensor | None
    codebook: Tensor | None


def empty_planes(kind: WeightType, rows: int, inputs: int, device: torch.device) -> Planes:
    coding = CODINGS[kind]

    def plane(numbers: int, dtype: torch.dtype, stretch: int = STRETCH) -> Tensor:
        shape = ceil_div(rows, BAND), ceil_div(inputs, stretch), BAND, numbers
        return torch.zeros(shape, dtype=dtype, device=device)

    def words(bits: int, run: int) -> Tensor:
        return plane(STRETCH // run * bits // 32, torch.int32)

    superscales = plane(2, torch.float32, inputs) if coding.has_global_scales else None
    if coding.scale_type == torch.int8:
        superscales = plane(2, torch.float16, SUPERBLOCK)
    return Planes(
        low=words(coding.low_bits, coding.run),
        high=words(coding.high_bits, coding.run) if coding.high_bits else None,
        scales=plane(STRETCH // coding.block * (1 + coding.has_minimums), coding.scale_type),
        superscales=superscales,
        zero_points=plane(4, torch.uint8) if coding.has_zero_points else None,
        signs=words(1, 1) if coding.has_signs else None,
        codebook=_codebook(kind, device) if coding.codes == "index" else None,
    )


@cache
def row_bytes(kind: WeightType, inputs: int) -> int:
    """Return the memory that one output takes in all the planes."""
    *planes, _ = empty_planes(kind, BAND, inputs, torch.device("meta"))
    return sum(plane.nbytes for plane in planes if plane is not None) // BAND


def store_rows(planes: Planes, first: int, stored: ByteArray, kind: WeightType) -> bool:
    """Store rows of a file's blocks, from row `first` on. Say whether their scales are usable."""
    coding, device = CODINGS[kind], planes.low.device
    rows = torch.arange(first, first + len(stored), device=device)

    def sent(numbers: np.ndarray | None, dtype: torch.dtype, size: int) -> Tensor:
        """Upload each row's numbers in stretches of `size`, with zeros to fill the last."""
        flat = torch.tensor(np.ascontiguousarray(numbers).view(np.uint8), device=device)
        flat = flat.view(len(rows), -1).view(dtype)
        return functional.pad(flat, (0, -flat.shape[1] % size)).unflatten(1, (-1, size))

    def store(plane: Tensor, numbers: Tensor) -> None:
        plane[rows // BAND, :, rows % BAND, : numbers.shape[2]] = numbers

    def store_codes(numbers: np.ndarray | None, dtype: torch.dtype) -> None:
        codes = sent(numbers, dtype, STRETCH // coding.run)
        store(planes.low, _words(codes, coding.low_bits, coding.threads))
        if planes.high is not None:
            store(planes.high, _words(codes >> coding.low_bits, coding.high_bits, coding.threads))

    blocks = planes.scales.shape[3]
    if kind in SCALED_SCHEMES:
        scaled = unpack_scaled(stored, kind)
        store_codes(scaled.codes, torch.uint8)
        store(planes.scales, sent(scaled.scales, torch.float32, blocks).to(coding.scale_type))
        if planes.zero_points is not None:
            store(planes.zero_points, sent(scaled.zero_points, torch.uint8, blocks))
        return bool(np.abs(scaled.scales).max() <= _LARGEST_SCALE)

    parts = unpack(stored, kind)
    if coding.codes == "index":
        store_codes(parts.indices, torch.int16)
    else:
        store_codes(parts.codes, torch.uint8)
    if planes.signs is not None:
        assert parts.signs is not None
        signs = sent(np.unpackbits(parts.signs, bitorder="little"), torch.uint8, STRETCH)
        store(planes.signs, _words(signs, 1, coding.threads))
    scales = parts.halves if parts.multipliers is None else parts.multipliers
    store(planes.scales, sent(scales, coding.scale_type, blocks))
    if planes.superscales is not None:
        if coding.has_global_scales:
            store(planes.superscales, sent(parts.global_scales, torch.float32, 2))
            return True  # NVFP4's scales are checked as they are read.
        store(planes.superscales, sent(parts.halves, torch.float16, 1 + coding.has_minimums))
    if coding.scale_type == torch.uint8:
        return bool(parts.halves.max() <= _LARGEST_EXPONENT)
    return bool(np.isfinite(parts.halves.view(np.float16)).all())


def dequantize(planes: Planes, rows: Tensor, kind: WeightType) -> Tensor:
    """Return some rows as float32, in whole stretches."""
    coding, band, place = CODINGS[kind], rows // BAND, rows % BAND
    own = Planes._make([*(p if p is None else p[band, :, place] for p in planes[:-1]), planes[-1]])
    scales = _scales(own, coding)
    values = _values(own, kind).view(len(rows), -1, coding.block) * scales[..., :1]
    return (values - scales[..., 1:] if coding.has_minimums else values).flatten(1)


def packed_levels(levels: tuple[int, ...]) -> tuple[int, int]:
    """Return a table of 16 signed bytes as two integers, which need no memory on a device."""
    first, second = np.array(levels, np.int8).view("<i8").tolist()
    return first, second


def _values(rows: Planes, kind: WeightType) -> Tensor:
    """Return the numbers that the scales multiply, by row and stretch."""
    coding = CODINGS[kind]
    codes = _fields(rows.low, coding.low_bits, coding.threads)
    if rows.high is not None:
        codes = codes | _fields(rows.high, coding.high_bits, coding.threads) << coding.low_bits
    if coding.codes == "e4m3":
        return _e4m3(codes.to(torch.uint8))
    if coding.codes in ("level", "e2m1"):
        levels = torch.where(codes < 8, *packed_levels(SCHEMES[kind].levels))
        return (levels >> 8 * (codes & 7)).to(torch.int8)
    if rows.codebook is not None:
        codes = _fields(rows.codebook[codes].flatten(2), 8, coding.threads)
    if rows.signs is not None:
        return torch.where(_fields(rows.signs, 1, coding.threads) > 0, -codes, codes)
    if rows.zero_points is not None:
        zero_points = rows.zero_points[..., : STRETCH // coding.block, None]
        return (codes.unflatten(2, (-1, coding.block)) - zero_points).flatten(2)
    return codes - coding.zero_point


def _scales(rows: Planes, coding: Coding) -> Tensor:
    """Return each block's scale as float32, and beside it its minimum if it has one."""
    scales, superscales = rows.scales, rows.superscales
    if coding.has_global_scales:  # The levels are twice the E2M1 values.
        assert superscales is not None
        scales, superscales = _e4m3(scales) / 2 * superscales[..., :1] / superscales[..., 1:], None
    elif coding.scale_type == torch.uint8:  # 2 ** (e - 128), in two steps for the subnormal ones
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32) / 2
    scales = scales.float().view(len(scales), -1, 1 + coding.has_minimums)
    if superscales is None:
        return scales
    halves = superscales[..., : scales.shape[2]].float() * coding.unit
    return scales * halves.repeat_interleave(SUPERBLOCK // coding.block, dim=1)


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


@cache
def _codebook(kind: WeightType, device: torch.device) -> Tensor:
    scheme = SCHEMES[kind]
    assert scheme.codebook
    levels = np.take(scheme.levels, scheme.codebook()) + CODINGS[kind].zero_point
    return _words(torch.tensor(levels[None]), 8, threads=1)[0].to(device)


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Return the places of a word's fields, by register and half."""
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device).view(2, -1).T


def _words(codes: Tensor, bits: int, threads: int) -> Tensor:
    fields = (codes & (1 << bits) - 1).unflatten(2, (-1, 16 // bits, threads, 2))
    placed = fields.permute(0, 1, 4, 2, 3, 5).int() << _shifts(bits, codes.device)
    return placed.sum((4, 5), dtype=torch.int32).flatten(2)


def _fields(words: Tensor, bits: int, threads: int) -> Tensor:
    placed = words.unflatten(2, (threads, -1, 1, 1)) >> _shifts(bits, words.device)
    return (placed & (1 << bits) - 1).permute(0, 1, 3, 4, 2, 5).flatten(2)
