"""Takes GGUF's types of under four bits apart, without rounding.

All have a half float for each superblock of 256 weights. The codebooks are the gguf package's.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray
from outrider.weights.scheme import Scheme, Unpacked, bit_fields, words
from outrider.weights.types import WeightType

_SIGN_BIT = 3  # of a code
# An IQ1 weight is -1, 0 or 1, plus or minus an eighth. These count in eighths.
_IQ1_LEVELS = (-7, 1, 9, -9, -1, 7, *[0] * 10)


def _q3_k(blocks: ByteArray) -> Unpacked:
    codes = bit_fields(blocks[:, 32:96], 2, run=32) | bit_fields(blocks[:, :32], 1, run=32) << 2
    scales = bit_fields(blocks[:, 96:104], 4, run=8) | bit_fields(blocks[:, 104:108], 2, run=4) << 4
    return Unpacked(codes, blocks[:, 108:], scales.view(np.uint8) - np.uint8(32))


def _q2_k(blocks: ByteArray) -> Unpacked:
    multipliers = _fields(blocks[:, :16], bits=4, count=2)
    return Unpacked(bit_fields(blocks[:, 16:80], 2, run=32), blocks[:, 80:], multipliers)


def _tq2_0(blocks: ByteArray) -> Unpacked:
    ones = np.ones((len(blocks), 8), np.uint8)
    return Unpacked(bit_fields(blocks[:, :64], 2, run=32), blocks[:, 64:], ones)


def _tq1_0(blocks: ByteArray) -> Unpacked:
    """A byte is a fraction in base 3, so multiplying it by 3 moves the next digit to the front."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    fractions = np.hstack([run * np.uint8(3**at) for run, digits in runs for at in range(digits)])
    codes = (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8)
    return Unpacked(words(codes), blocks[:, 52:], np.ones((len(blocks), 8), np.uint8))


def _iq3_s(blocks: ByteArray) -> Unpacked:
    indices = _indices(blocks[:, 2:66], _fields(blocks[:, 66:74], bits=1, count=8))
    scales = _fields(blocks[:, 106:], bits=4, count=2)
    return _looked_up(WeightType.IQ3_S, blocks[:, :2], scales, indices, blocks[:, 74:106])


def _iq3_xxs(blocks: ByteArray) -> Unpacked:
    scales, signs = _scales_and_signs(words(blocks[:, 66:]))
    return _looked_up(WeightType.IQ3_XXS, blocks[:, :2], scales, blocks[:, 2:66], signs)


def _iq2_s(blocks: ByteArray) -> Unpacked:
    indices = _indices(blocks[:, 2:34], _fields(blocks[:, 66:74], bits=2, count=4))
    scales = _fields(blocks[:, 74:], bits=4, count=2)
    return _looked_up(WeightType.IQ2_S, blocks[:, :2], scales, indices, blocks[:, 34:66])


def _iq2_xs(blocks: ByteArray) -> Unpacked:
    runs, scales = words(blocks[:, 2:66]).view(np.uint16), _fields(blocks[:, 66:], bits=4, count=2)
    return _looked_up(WeightType.IQ2_XS, blocks[:, :2], scales, runs & 511, _with_parity(runs >> 9))


def _iq2_xxs(blocks: ByteArray) -> Unpacked:
    pairs = words(blocks[:, 2:])
    indices = np.ascontiguousarray(pairs[:, ::2]).view(np.uint8)
    scales, signs = _scales_and_signs(pairs[:, 1::2])
    return _looked_up(WeightType.IQ2_XXS, blocks[:, :2], scales, indices, signs)


def _iq1_s(blocks: ByteArray) -> Unpacked:
    rest = words(blocks[:, 34:]).view(np.uint16)
    high = _fields(rest, bits=3, count=4) | (rest >> 15 << 3).repeat(4, axis=1)
    indices = _indices(blocks[:, 2:34], high)
    return _looked_up(WeightType.IQ1_S, blocks[:, :2], rest >> 12 & 7, indices)


def _iq1_m(blocks: ByteArray) -> Unpacked:
    """The half float lies in four pieces, above the scales."""
    indices = _indices(blocks[:, :32], _fields(blocks[:, 32:48], bits=4, count=2))
    rest = words(blocks[:, 48:]).view(np.uint16)
    places = np.arange(0, 16, 4, dtype=np.uint16)
    half = np.bitwise_or.reduce(rest >> 12 << places, axis=1, keepdims=True)
    scales = _fields(rest, bits=3, count=4)
    return _looked_up(WeightType.IQ1_M, half.view(np.uint8), scales, indices)


def _write_iq1_m_half(blocks: ByteArray, halves: ByteArray) -> None:
    pieces = _fields(halves, bits=4, count=2)
    blocks[:, 49::2] = blocks[:, 49::2] & 15 | pieces << 4


def _fields(numbers: NDArray[Any], bits: int, count: int) -> NDArray[Any]:
    """Replace each number with its lowest `count` fields, the lowest first."""
    fields = [numbers >> bits * field & 2**bits - 1 for field in range(count)]
    return np.stack(fields, axis=2).reshape(len(numbers), -1)


def _indices(low_bytes: ByteArray, high_bits: NDArray[Any]) -> NDArray[np.integer]:
    return low_bytes | high_bits.astype(np.uint16) << 8


def _scales_and_signs(both: NDArray[Any]) -> tuple[NDArray[Any], ByteArray]:
    return both >> 28, _with_parity(_fields(both, bits=7, count=4))


def _with_parity(seven_signs: NDArray[Any]) -> ByteArray:
    """Add the eighth sign of a run, which makes the number of negative weights even."""
    return np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8).take(seven_signs)


def _looked_up(
    kind: WeightType,
    halves: ByteArray,
    scales: NDArray[Any],
    indices: NDArray[Any],
    signs: ByteArray | None = None,
) -> Unpacked:
    codes = words(_codebook(kind).take(indices, axis=0).reshape(len(indices), -1))
    if signs is not None:
        codes |= words(np.unpackbits(signs, axis=1, bitorder="little")) << _SIGN_BIT
    multipliers = (2 * scales + 1).astype(np.uint8)
    return Unpacked(codes, halves, multipliers, indices=indices.astype(np.uint16), signs=signs)


@cache
def _codebook(kind: WeightType) -> ByteArray:
    """An IQ1 codebook comes twice: first with the eighth added, and then with it subtracted."""
    source = getattr(quants, kind.name)
    source.init_grid()
    codes = np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8)
    return codes if LOW_BIT_SCHEMES[kind].has_signs else np.vstack([codes, codes + np.uint8(3)])


def _with_codebook(
    kind: WeightType, unpack: Callable[[ByteArray], Unpacked], block: int, unit: float
) -> Scheme:
    has_signs, levels = kind not in (WeightType.IQ1_S, WeightType.IQ1_M), _IQ1_LEVELS
    if has_signs:
        magnitudes = [*getattr(quants, kind.name).grid_map, *[0] * 8][: 1 << _SIGN_BIT]
        levels = (*magnitudes, *(-each for each in magnitudes))
    return Scheme(
        unpack=unpack,
        write_halves=_write_iq1_m_half if kind == WeightType.IQ1_M else None,
        bits=4,
        levels=levels,
        block=block,
        nested=True,
        unit=unit,
        codebook=partial(_codebook, kind),
        has_signs=has_signs,
    )


LOW_BIT_SCHEMES = {
    WeightType.Q3_K: Scheme(unpack=_q3_k, bits=3, zero_point=4, block=16, nested=True),
    WeightType.Q2_K: Scheme(unpack=_q2_k, bits=2, block=16, nested=True, has_minimums=True),
    WeightType.TQ2_0: Scheme(unpack=_tq2_0, bits=2, zero_point=1, nested=True),
    WeightType.TQ1_0: Scheme(unpack=_tq1_0, bits=2, zero_point=1, nested=True),
    WeightType.IQ3_S: _with_codebook(WeightType.IQ3_S, _iq3_s, block=32, unit=1),
    WeightType.IQ3_XXS: _with_codebook(WeightType.IQ3_XXS, _iq3_xxs, block=32, unit=1 / 4),
    WeightType.IQ2_S: _with_codebook(WeightType.IQ2_S, _iq2_s, block=16, unit=1 / 8),
    WeightType.IQ2_XS: _with_codebook(WeightType.IQ2_XS, _iq2_xs, block=16, unit=1 / 8),
    WeightType.IQ2_XXS: _with_codebook(WeightType.IQ2_XXS, _iq2_xxs, block=32, unit=1 / 8),
    WeightType.IQ1_M: _with_codebook(WeightType.IQ1_M, _iq1_m, block=16, unit=1 / 8),
    WeightType.IQ1_S: _with_codebook(WeightType.IQ1_S, _iq1_s, block=32, unit=1 / 8),
}
