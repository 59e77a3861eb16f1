"""How a block's codes of 4, 5, 6 or 8 bits fill its groups, so that they unpack cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from outrider.jit.emitter import I32
from outrider.jit.values import Value, as_value
from outrider.weights.scheme import EACH_BYTE, Words

Index = Value | int
Groups = Callable[[Index], Value]
Codes = list[tuple[Index, Value]]


class Coding(ABC):
    steps: ClassVar[int]

    @abstractmethod
    def write(self, codes: Words) -> Words:
        """Pack words of four codes into groups. The axes are panel, block, word and lane."""

    @abstractmethod
    def read(self, group: Groups, step: Index) -> Codes:
        """Unpack one step's words, each with the number of its first input."""


class _Bytes(Coding):
    steps = 8

    def write(self, codes: Words) -> Words:
        return codes

    def read(self, group: Groups, step: Index) -> Codes:
        return [(4 * step, group(step))]


class _SixBits(Coding):
    """Of a block's 16 codes, 12 have a byte each, and four lie in those bytes' top bits."""

    steps = 1

    def write(self, codes: Words) -> Words:
        shifts = np.array([6, 4, 2], np.uint32)[:, None]
        return codes[:, :, :3] | (codes[:, :, 3:] << shifts & 0xC0 * EACH_BYTE)

    def read(self, group: Groups, step: Index) -> Codes:
        a, b, c = map(group, range(3))
        last = (a >> 6 & 3 * EACH_BYTE) | (b >> 4 & 12 * EACH_BYTE) | (c >> 2 & 48 * EACH_BYTE)
        return [*((4 * i, each & 63 * EACH_BYTE) for i, each in enumerate((a, b, c))), (12, last)]


class _FiveBits(Coding):
    """A byte holds input i, and above it the top three bits of input i + 16.

    A fifth group holds the low two bits that are left over, in a quarter of a byte for each group.
    """

    steps = 4

    def write(self, codes: Words) -> Words:
        earlier, later = codes[:, :, :4], codes[:, :, 4:]
        low_bits = (later & 3 * EACH_BYTE) << 2 * np.arange(4, dtype=np.uint32)[:, None]
        fifth = np.bitwise_or.reduce(low_bits, axis=2, keepdims=True)
        return np.concatenate([earlier | (later & 0x1C * EACH_BYTE) << 3, fifth], axis=2)

    def read(self, group: Groups, step: Index) -> Codes:
        both, low_bits = group(step), group(4) >> as_value(2 * step).to(I32)
        later = ((both >> 3) & 0x1C * EACH_BYTE) | (low_bits & 3 * EACH_BYTE)
        return [(4 * step, both & 0x1F * EACH_BYTE), (4 * step + 16, later)]


class _Nibbles(Coding):
    """A byte holds inputs i and i + 16."""

    steps = 4

    def write(self, codes: Words) -> Words:
        return codes[:, :, : self.steps] | (codes[:, :, self.steps :] << 4)

    def read(self, group: Groups, step: Index) -> Codes:
        both, later = group(step), 4 * step + 4 * self.steps
        return [(4 * step, both & 15 * EACH_BYTE), (later, (both >> 4) & 15 * EACH_BYTE)]


class _SixteenNibbles(_Nibbles):
    """A byte holds inputs i and i + 8."""

    steps = 2


# By the bits of a code and the length of a block.
CODINGS: dict[tuple[int, int], Coding] = {
    (8, 32): _Bytes(),
    (6, 16): _SixBits(),
    (5, 32): _FiveBits(),
    (4, 32): _Nibbles(),
    (4, 16): _SixteenNibbles(),
}
