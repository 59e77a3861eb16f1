"""The packed layout of each weight type: how NumPy writes it and how a kernel reads it.

A matrix is cut into panels of one output per vector lane, and a panel into blocks of 32 inputs.
A block holds its lanes' scales, if the type has any, and then a run of groups. A group is one
vector, with four bytes for each lane. So a panel streams from memory front to back.

In a *skewed* panel, lane l begins its block at input 4 * l and wraps around. The lanes then need
consecutive activations, which an instruction can read from memory, and not the same four, which
would take an instruction of their own to broadcast.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from outrider.core.arrays import ByteArray
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, as_value
from outrider.weights.quantization import BLOCK, decode

LAYOUT_VERSION = 3
_EACH_BYTE = 0x01010101
_LOW_NIBBLES = 0x0F * _EACH_BYTE

Index = Value | int
# Of 32 bits, indexed by panel, block, word and lane.
Words = NDArray[np.integer]


@dataclass(frozen=True)
class PanelFormat(ABC):
    isa: InstructionSet
    type: Type
    bits: int
    skewed: bool = False
    scale_bytes: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return self.type.name + "_skewed" * self.skewed

    @property
    def groups(self) -> int:
        """How many a kernel steps through."""
        return BLOCK * self.bits // 32

    @property
    def block_bytes(self) -> int:
        return self.isa.lanes * (self.scale_bytes + BLOCK * self.bits // 8)

    def pack(self, rows: ByteArray) -> bytes:
        """Panels from rows in GGUF's layout, whose count is a multiple of the lanes."""
        lanes = self.isa.lanes
        blocks = rows.reshape(len(rows) // lanes, lanes, -1, self.block_bytes // lanes)
        scales = np.ascontiguousarray(blocks[..., : self.scale_bytes]).transpose(0, 2, 1, 3)
        words = np.ascontiguousarray(blocks[..., self.scale_bytes :]).view(np.uint32)
        groups = np.ascontiguousarray(self._recode(words.transpose(0, 2, 3, 1))).view(np.uint8)
        count = scales.shape[0] * scales.shape[1]
        parts = [scales.reshape(count, lanes * self.scale_bytes), groups.reshape(count, -1)]
        return np.hstack(parts).tobytes()

    def group(self, block: Pointer, index: Index) -> Value:
        lanes = self.isa.lanes
        return ((block + lanes * self.scale_bytes).view(I32) + index * lanes).load(lanes)

    def input_of(self, lane: Value, number: Index) -> Index:
        """Which of the block's inputs this lane holds where lane 0 holds input `number`."""
        return (4 * lane + number) % BLOCK if self.skewed else number

    def _recode(self, stored: Words) -> Words:
        return stored

    @abstractmethod
    def magnitudes(self, rows: ByteArray) -> NDArray[Any]:
        """Numbers that are all finite if the weights in these GGUF rows are."""

    @abstractmethod
    def weights(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        """A group as float vectors, each with the number of its input within the block."""


class BlockFormat(PanelFormat):
    """Small integers, with a half-float scale for each block."""

    scale_bytes = 2

    @property
    def zero_point(self) -> int:
        return self.isa.dots[self.bits].zero_point

    def scales(self, block: Pointer) -> Value:
        return self.isa.from_half(block.view(I16).load(self.isa.lanes))

    @abstractmethod
    def codes(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        """A group as vectors of four codes a lane, each with the number of its first input."""

    def weights(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        scales, weights = self.scales(block), []
        for first, codes in self.codes(block, index):
            signed = (codes.view(I8) - self.zero_point).view(I32)
            for byte in range(4):
                number = signed << (24 - 8 * byte) >> 24
                weights.append((first + byte, number.to(F32) * scales))
        return weights

    def magnitudes(self, rows: ByteArray) -> NDArray[Any]:
        return rows.view(np.float16)[:, :: self.block_bytes // self.isa.lanes // 2]

    def _skew(self, codes: Words) -> Words:
        """Of eight words, with a byte for each code."""
        if not self.skewed:
            return codes
        word, lane = np.indices(codes.shape[2:])
        return codes[:, :, (word + lane) % 8, lane]


class ByteFormat(BlockFormat):
    def codes(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        return [(4 * index, self.group(block, index))]

    def _recode(self, stored: Words) -> Words:
        # GGUF's bytes are signed, and adding 0 or 128 changes at most their top bit.
        return self._skew(stored) ^ np.uint32(self.zero_point * _EACH_BYTE)


class NibbleFormat(BlockFormat):
    """As in GGUF, a byte holds inputs i and i + 16, and they already carry their zero point."""

    def codes(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        group = self.group(block, index)
        return [(4 * index, group & _LOW_NIBBLES), (4 * index + 16, (group >> 4) & _LOW_NIBBLES)]

    def _recode(self, stored: Words) -> Words:
        codes = self._skew(_split_nibbles(stored))
        return codes[:, :, :4] | (codes[:, :, 4:] << 4)


class FiveBitFormat(BlockFormat):
    """A byte holds input i, and above it the top three bits of input i + 16.

    A fifth group holds the low two bits that are left over, in a quarter of a byte for each group.
    """

    @property
    def groups(self) -> int:
        return 4

    def codes(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        group = self.group(block, index)
        low_bits = self.group(block, self.groups) >> as_value(2 * index).to(I32)
        later = ((group >> 3) & 0x1C * _EACH_BYTE) | (low_bits & 3 * _EACH_BYTE)
        return [(4 * index, group & 0x1F * _EACH_BYTE), (4 * index + 16, later)]

    def _recode(self, stored: Words) -> Words:
        word = np.arange(8, dtype=np.uint32)[:, None]
        # GGUF has input i's top bit at bit i. The product sends four of them to a byte each.
        tops = ((stored[:, :, :1] >> 4 * word) & 15) * 0x204081 & _EACH_BYTE
        codes = self._skew(_split_nibbles(stored[:, :, 1:]) | tops << 4)
        earlier, later = codes[:, :, :4], codes[:, :, 4:]
        low_bits = (later & 3 * _EACH_BYTE) << 2 * word[:4]
        fifth = np.bitwise_or.reduce(low_bits, axis=2, keepdims=True)
        return np.concatenate([earlier | (later & 0x1C * _EACH_BYTE) << 3, fifth], axis=2)


def _split_nibbles(words: Words) -> Words:
    return np.concatenate([words, words >> 4], axis=2) & _LOW_NIBBLES


class FloatFormat(PanelFormat):
    def weights(self, block: Pointer, index: Index) -> list[tuple[Index, Value]]:
        group = self.group(block, index)
        if self.type == Type.F32:
            return [(index, group.view(F32))]
        if self.type == Type.BF16:
            even, odd = (group << 16).view(F32), (group >> 16 << 16).view(F32)
        else:
            even, odd = (self.isa.from_half(half.to(I16)) for half in (group, group >> 16))
        return [(2 * index, even), (2 * index + 1, odd)]

    def magnitudes(self, rows: ByteArray) -> NDArray[Any]:
        return decode(rows, self.type)


_FORMATS: dict[Type, tuple[type[PanelFormat], int]] = {
    Type.Q8_0: (ByteFormat, 8),
    Type.Q5_0: (FiveBitFormat, 5),
    Type.Q4_0: (NibbleFormat, 4),
    Type.BF16: (FloatFormat, 16),
    Type.F16: (FloatFormat, 16),
    Type.F32: (FloatFormat, 32),
}
NATIVE_TYPES = tuple(_FORMATS)


def panel_format(isa: InstructionSet, kind: Type, full_precision: bool) -> PanelFormat:
    """Only a product with integer activations can read a skewed panel."""
    layout, bits = _FORMATS[kind]
    skewed = isa.tile.skewed and issubclass(layout, BlockFormat) and not full_precision
    return layout(isa, kind, bits, skewed)
