"""How a quantized matrix lies on a device: with the file's own codes and scales, in planes.

A plane's axes are a *band* of 16 outputs, a *stretch* of 128 inputs, the output within the band,
and that output's numbers for the stretch. So what a tile needs for one step lies together.

Codes lie as a tensor core wants them. There, each of four threads holds the inputs `8 i + 2 t` and
`8 i + 2 t + 1` in the halves of its register i. Thread t has words of its own in the plane, whose
two halves list those inputs' fields by i. One shift and one mask then fill a register.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.system.arrays import ByteArray, ceil_div
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, Scheme, unpack
from outrider.weights.types import WeightType

BAND, STRETCH = 16, 128
_THREADS, _REGISTERS = 4, 16
_LARGEST_EXPONENT = 252  # of MXFP4. With the next, its largest code would overflow a float.


class Planes(NamedTuple):
    """A quantized matrix.

    Attributes:
        low, high: The codes. Those of five or six bits keep their top bits in `high`.
        scales: For each block: a half float, MXFP4's exponent, NVFP4's E4M3, or a signed byte that
            multiplies the superblock's half float. A block's minimum follows its scale.
        superscales: Those half floats, always two. In this plane a stretch is a superblock.
            For NVFP4 it is a whole row, with its global scale's multiplier and divisor as float32.
    """

    low: Tensor
    high: Tensor | None
    scales: Tensor
    superscales: Tensor | None


def field_bits(scheme: Scheme) -> tuple[int, int]:
    """Return how many of a code's bits are in the low plane, and how many in the high one."""
    return (8, 0) if scheme.bits == 8 else (4, scheme.bits - 4)


def empty_planes(kind: WeightType, rows: int, inputs: int, device: torch.device) -> Planes:
    scheme = SCHEMES[kind]

    def plane(numbers: int, dtype: torch.dtype, stretch: int = STRETCH) -> Tensor:
        shape = ceil_div(rows, BAND), ceil_div(inputs, stretch), BAND, numbers
        return torch.zeros(shape, dtype=dtype, device=device)

    low, high = (plane(_THREADS * n, torch.int32) if n else None for n in field_bits(scheme))
    each = 1 + scheme.has_minimums
    scale_type = torch.uint8 if scheme.has_exponents or scheme.has_global_scales else torch.float16
    scales = plane(STRETCH // scheme.block * each, torch.int8 if scheme.nested else scale_type)
    if scheme.has_global_scales:
        return Planes(low, high, scales, plane(2, torch.float32, inputs))
    return Planes(low, high, scales, plane(2, torch.float16, SUPERBLOCK) if scheme.nested else None)


def store_rows(planes: Planes, first: int, stored: ByteArray, kind: WeightType) -> bool:
    """Store rows of a file's blocks, from row `first` on. Say whether their scales are finite."""
    scheme, parts, device = SCHEMES[kind], unpack(stored, kind), planes.low.device
    rows = torch.arange(first, first + len(stored), device=device)

    def sent(numbers: np.ndarray, dtype: torch.dtype, size: int) -> Tensor:
        """Upload each row's numbers in stretches of `size`, with zeros to fill the last."""
        flat = torch.tensor(np.ascontiguousarray(numbers).view(np.uint8), device=device)
        flat = flat.view(len(rows), -1).view(dtype)
        return functional.pad(flat, (0, -flat.shape[1] % size)).unflatten(1, (-1, size))

    def store(plane: Tensor, numbers: Tensor) -> None:
        plane[rows // BAND, :, rows % BAND] = numbers

    codes, (low_bits, high_bits) = sent(parts.codes, torch.uint8, STRETCH), field_bits(scheme)
    store(planes.low, _words(codes, low_bits))
    if planes.high is not None:
        store(planes.high, _words(codes >> low_bits, high_bits))
    scales = parts.halves if parts.multipliers is None else parts.multipliers
    store(planes.scales, sent(scales, planes.scales.dtype, planes.scales.shape[3]))
    if planes.superscales is not None:
        if parts.global_scales is not None:
            store(planes.superscales, sent(parts.global_scales, torch.float32, 2))
            return True  # NVFP4's scales are checked as they are read.
        store(planes.superscales, sent(parts.halves, torch.float16, 1 + scheme.has_minimums))
    if scheme.has_exponents:
        return bool(parts.halves.max() <= _LARGEST_EXPONENT)
    return bool(np.isfinite(parts.halves.view(np.float16)).all())


def dequantize(planes: Planes, rows: Tensor, kind: WeightType) -> Tensor:
    """Return some rows as float32, in whole stretches."""
    scheme, band, place = SCHEMES[kind], rows // BAND, rows % BAND
    low, high, scales, superscales = (p if p is None else p[band, :, place] for p in planes)
    assert low is not None
    assert scales is not None
    codes = _fields(low) if high is None else _fields(low) | _fields(high) << 4
    values = _levels(codes, scheme.levels) if scheme.levels else codes - scheme.zero_point
    if scheme.has_exponents:  # 2 ** (e - 128), in two steps since the smallest are subnormal
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32) / 2
    if scheme.has_global_scales:  # As a half float, an E4M3 is 256 times too small.
        assert superscales is not None
        scales = (scales.short() << 7).view(torch.float16).float() * 128
        scales, superscales = scales * superscales[..., :1] / superscales[..., 1:], None
    scales = scales.float().view(len(rows), -1, 1 + scheme.has_minimums)
    if superscales is not None:
        halves = superscales[..., : scales.shape[2]]
        scales = scales * halves.repeat_interleave(SUPERBLOCK // scheme.block, dim=1)
    values = values.view(len(rows), -1, scheme.block) * scales[..., :1]
    return (values - scales[..., 1:] if scheme.has_minimums else values).flatten(1)


def packed_levels(levels: tuple[int, ...]) -> tuple[int, int]:
    """Return a table of 16 signed bytes as two integers, which need no memory on a device."""
    first, second = np.array(levels, np.int8).view("<i8").tolist()
    return first, second


def _levels(codes: Tensor, levels: tuple[int, ...]) -> Tensor:
    return (torch.where(codes < 8, *packed_levels(levels)) >> 8 * (codes & 7)).to(torch.int8)


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Return the places of a word's fields, by register and half."""
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device).view(2, -1).T


def _words(codes: Tensor, bits: int) -> Tensor:
    fields = (codes & (1 << bits) - 1).unflatten(2, (bits, _REGISTERS // bits, _THREADS, 2))
    placed = fields.permute(0, 1, 4, 2, 3, 5).int() << _shifts(bits, codes.device)
    return placed.sum((4, 5), dtype=torch.int32).flatten(2)


def _fields(words: Tensor) -> Tensor:
    bits = words.shape[2] // _THREADS
    placed = words.unflatten(2, (_THREADS, bits, 1, 1)) >> _shifts(bits, words.device)
    return (placed & (1 << bits) - 1).permute(0, 1, 3, 4, 2, 5).reshape(len(words), -1)
