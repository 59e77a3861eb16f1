"""The packed layout of each weight type: how NumPy writes it and how a kernel reads it.

A matrix is cut into panels of one output per vector lane, and a panel into blocks of 32 inputs.
A block holds its lanes' scales, if the type has any, and then a run of groups. A group is one
vector, with four bytes for each lane. So a panel streams from memory front to back.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from outrider.core.arrays import ByteArray
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.memory import Pointer
from outrider.jit.values import Value
from outrider.weights.quantization import BLOCK, decode

LAYOUT_VERSION = 1
NATIVE_TYPES = (Type.Q8_0, Type.Q4_0, Type.BF16, Type.F16, Type.F32)


@dataclass(frozen=True)
class PanelFormat(ABC):
    isa: InstructionSet
    type: Type
    bits: int
    scale_bytes: int

    @property
    def groups(self) -> int:
        return BLOCK * self.bits // 32

    @property
    def block_bytes(self) -> int:
        return self.isa.lanes * (self.scale_bytes + 4 * self.groups)

    def pack(self, rows: ByteArray) -> bytes:
        """Panels from rows in GGUF's layout, whose count is a multiple of the lanes."""
        lanes = self.isa.lanes
        blocks = rows.reshape(len(rows) // lanes, lanes, -1, self.block_bytes // lanes)
        scales = np.ascontiguousarray(blocks[..., : self.scale_bytes]).transpose(0, 2, 1, 3)
        codes = self._recode(np.ascontiguousarray(blocks[..., self.scale_bytes :]))
        groups = np.ascontiguousarray(codes.view(np.uint32).transpose(0, 2, 3, 1)).view(np.uint8)
        count = scales.shape[0] * scales.shape[1]
        parts = [scales.reshape(count, lanes * self.scale_bytes), groups.reshape(count, -1)]
        return np.hstack(parts).tobytes()

    def group(self, block: Pointer, index: Value) -> Value:
        lanes = self.isa.lanes
        return ((block + lanes * self.scale_bytes).view(I32) + index * lanes).load(lanes)

    def _recode(self, codes: ByteArray) -> ByteArray:
        return codes

    @abstractmethod
    def magnitudes(self, rows: ByteArray) -> NDArray[Any]:
        """Numbers that are all finite if the weights in these GGUF rows are."""

    @abstractmethod
    def weights(self, block: Pointer, index: Value) -> list[tuple[Value, Value]]:
        """A group as float vectors, each with the number of its input within the block."""


class BlockFormat(PanelFormat):
    """Q8_0 and Q4_0: small integers with a half-float scale for each block."""

    def scales(self, block: Pointer) -> Value:
        return self.isa.from_half(block.view(I16).load(self.isa.lanes))

    def codes(self, block: Pointer, index: Value) -> list[tuple[Value, Value]]:
        """A group as byte vectors, each with the number of the first of its four inputs."""
        group = self.group(block, index)
        if self.bits == 8:
            return [(4 * index, group.view(I8))]
        low, high = group & 0x0F0F0F0F, (group >> 4) & 0x0F0F0F0F
        return [(4 * index, low.view(I8)), (4 * index + BLOCK // 2, high.view(I8))]

    @property
    def zero_point(self) -> int:
        return self.isa.dots[self.bits].zero_point

    def weights(self, block: Pointer, index: Value) -> list[tuple[Value, Value]]:
        scales, weights = self.scales(block), []
        for first, codes in self.codes(block, index):
            signed = (codes - self.zero_point).view(I32)
            for byte in range(4):
                number = signed << (24 - 8 * byte) >> 24
                weights.append((first + byte, number.to(F32) * scales))
        return weights

    def magnitudes(self, rows: ByteArray) -> NDArray[Any]:
        return rows.view(np.float16)[:, :: 1 + 2 * self.groups]

    def _recode(self, codes: ByteArray) -> ByteArray:
        # GGUF's nibbles already carry their zero point; its bytes are signed.
        return codes + np.uint8(self.zero_point) if self.bits == 8 else codes


class FloatFormat(PanelFormat):
    def weights(self, block: Pointer, index: Value) -> list[tuple[Value, Value]]:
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


def panel_format(isa: InstructionSet, kind: Type) -> PanelFormat:
    if kind in (Type.Q8_0, Type.Q4_0):
        return BlockFormat(isa, kind, bits=8 if kind == Type.Q8_0 else 4, scale_bytes=2)
    return FloatFormat(isa, kind, bits=32 if kind == Type.F32 else 16, scale_bytes=0)
