"""How a block's codes of 2 to 8 bits fill its groups, so that they unpack cheaply."""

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

# The numbers to 7, with their bits reversed. `low_bit_formats` says what for.
SKEWED_ORDER = (0, 4, 2, 6, 1, 5, 3, 7)


class GroupCoding(ABC):
    steps: ClassVar[int]

    @abstractmethod
    def write(self, codes: Words) -> Words:
        """Pack words of four codes into groups. The axes are panel, block, word and lane."""

    @abstractmethod
    def read(self, group: Groups, step: Index) -> Codes:
        """Unpack one step's words, each with the number of its first input."""


class _Bytes(GroupCoding):
    steps = 8

    def write(self, codes: Words) -> Words:
        return codes

    def read(self, group: Groups, step: Index) -> Codes:
        return [(4 * step, group(step))]


class _SixBits(GroupCoding):
    """Of a block's 16 codes, 12 have a byte each, and four lie in those bytes' top bits."""

    steps = 1

    def write(self, codes: Words) -> Words:
        shifts = np.array([6, 4, 2], np.uint32)[:, None]
        return codes[:, :, :3] | (codes[:, :, 3:] << shifts & 0xC0 * EACH_BYTE)

    def read(self, group: Groups, step: Index) -> Codes:
        a, b, c = map(group, range(3))
        last = (a >> 6 & 3 * EACH_BYTE) | (b >> 4 & 12 * EACH_BYTE) | (c >> 2 & 48 * EACH_BYTE)
        return [*((4 * i, each & 63 * EACH_BYTE) for i, each in enumerate((a, b, c))), (12, last)]


class _FiveBits(GroupCoding):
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


class _Nibbles(GroupCoding):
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


class _ThreeBits(GroupCoding):
    """A byte of each of three groups holds two codes, and two bits of the last two words' codes."""

    steps = 1

    def write(self, codes: Words) -> Words:
        a, b = codes[:, :, 6], codes[:, :, 7]
        tops = a >> 2 & EACH_BYTE | b >> 1 & 2 * EACH_BYTE
        spare = np.stack([a & 3 * EACH_BYTE, b & 3 * EACH_BYTE, tops], axis=2)
        return codes[:, :, 0:6:2] | codes[:, :, 1:6:2] << 3 | spare << 6

    def read(self, group: Groups, step: Index) -> Codes:
        groups = a, b, tops = group(0), group(1), group(2)
        words = [each >> shift & 7 * EACH_BYTE for each in groups for shift in (0, 3)]
        for low, shift in (a, 4), (b, 5):
            words.append(low >> 6 & 3 * EACH_BYTE | tops >> shift & 4 * EACH_BYTE)
        return [(4 * number, each) for number, each in enumerate(words)]


class _TwoBits(GroupCoding):
    """A byte holds inputs i, i + 4, i + 8 and i + 12."""

    steps = 1

    def write(self, codes: Words) -> Words:
        return (
            codes[:, :, ::4]
            | codes[:, :, 1::4] << 2
            | codes[:, :, 2::4] << 4
            | codes[:, :, 3::4] << 6
        )

    def read(self, group: Groups, step: Index) -> Codes:
        return [(4 * i, group(i // 4) >> i % 4 * 2 & 3 * EACH_BYTE) for i in range(8)]


# By the bits of a code and the length of a block.
CODINGS: dict[tuple[int, int], GroupCoding] = {
    (8, 32): _Bytes(),
    (6, 16): _SixBits(),
    (5, 32): _FiveBits(),
    (4, 32): _Nibbles(),
    (4, 16): _SixteenNibbles(),
    (3, 32): _ThreeBits(),
    (2, 32): _TwoBits(),
}
