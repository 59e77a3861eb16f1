"""The packed layout of each weight type: how NumPy writes it and how a kernel reads it.

A matrix is cut into panels of one output per vector lane, and a panel into blocks of inputs.
A block holds its lanes' scales, if the type has any, and then a run of groups. A group is one
vector, with four bytes for each lane. Where scales are nested, the halves that a superblock shares
stand before its first block. So a panel streams from memory front to back.

In a *skewed* panel, lane l begins its block at input 4 * l and wraps around. The lanes then need
consecutive activations, which an instruction can read from memory, and not the same four, which
would take an instruction of their own to broadcast.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.codes import CODINGS, GroupCoding, Index
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant
from outrider.system.arrays import ByteArray
from outrider.weights.blocks import BLOCK, SCHEMES, SUPERBLOCK, unpack
from outrider.weights.quantization import decode
from outrider.weights.scheme import EACH_BYTE, Scheme, Unpacked
from outrider.weights.types import WeightType

LAYOUT_VERSION = 5
# Two rows of this length have a dot product under 2**31. Rounding can lengthen a row of n numbers
# by half the root of n, and the rest of that allowance is for the error in measuring it.
INT16_MAX, INT16_ROW_LENGTH, INT16_ROUNDING = 32767, 46300.0, 0.6


class BlockLayout(NamedTuple):
    """One block of a panel. `shared` holds the factors of its superblock or its row, as floats."""

    number: Value
    start: Pointer
    shared: tuple[Value, ...] = ()


@dataclass(frozen=True)
class PanelFormat(ABC):
    isa: InstructionSet
    type: WeightType
    skewed: bool = False
    can_skew: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.type.name + "_skewed" * self.skewed

    @property
    def block_size(self) -> int:
        return BLOCK

    @property
    @abstractmethod
    def block_bytes(self) -> int: ...

    @property
    @abstractmethod
    def steps(self) -> int:
        """Count the steps in which a kernel goes through a block."""

    @property
    def mean_block_bytes(self) -> int:
        """Return the size of a block with its share of the superblock's factors."""
        return int(self.panel_bytes(SUPERBLOCK)) * self.block_size // SUPERBLOCK

    def panel_bytes(self, inputs: Any) -> Any:
        """Return the size of a panel, for `inputs` that is an int or a generated value."""
        return inputs // self.block_size * self.block_bytes

    def blocks(self, panel: Pointer, inputs: Value) -> Iterator[BlockLayout]:
        for number in loop(inputs // self.block_size):
            yield BlockLayout(number, panel + number * self.block_bytes)

    def input_of(self, lane: Value, number: Index) -> Index:
        """Return the input that this lane holds where lane 0 holds input `number`."""
        return (4 * lane + number) % self.block_size if self.skewed else number

    @abstractmethod
    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        """Make panels from rows in GGUF's layout, whose count is a multiple of the lanes.

        Also return some numbers that are all finite if the weights are.
        """

    @abstractmethod
    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        """Load a step's weights as float vectors, each with the index of its input in the block."""

    def add_products(
        self, block: BlockLayout, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        """Add a block's dot product with each row's floats to that row's total."""
        sums = [Variable(constant(0, F32, self.isa.lanes)) for _ in rows]
        for step in loop(self.steps):
            for feature, weights in self.weights(block, step):
                for row, row_sum in zip(rows, sums, strict=True):
                    row_sum.value = self.isa.multiply_add(weights, row[feature], row_sum.value)
        for row_sum, total in zip(sums, totals, strict=True):
            total.value += row_sum.value

    def _across_lanes(self, items: NDArray[Any], rows: int, per_block: int) -> NDArray[Any]:
        """Reorder row-major items to the axes panel, block, item and lane."""
        lanes = self.isa.lanes
        return items.reshape(rows // lanes, lanes, -1, per_block).transpose(0, 2, 3, 1)


class FloatFormat(PanelFormat):
    @property
    def steps(self) -> int:
        return BLOCK * self.type.block_bytes // 4

    @property
    def block_bytes(self) -> int:
        return 4 * self.isa.lanes * self.steps

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        groups = self._across_lanes(rows.view(np.uint32), len(rows), self.steps)
        return groups.tobytes(), decode(rows, self.type)

    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        group = (block.start.view(I32) + step * self.isa.lanes).load(self.isa.lanes)
        if self.type == WeightType.F32:
            return [(step, group.view(F32))]
        if self.type == WeightType.BF16:
            even, odd = (group << 16).view(F32), (group >> 16 << 16).view(F32)
        else:
            even, odd = (self.isa.from_half(half.to(I16)) for half in (group, group >> 16))
        return [(2 * step, even), (2 * step + 1, odd)]


class Int16Format(PanelFormat):
    """Floats rounded to 16-bit integers. A panel begins with the scale of each lane's row."""

    @classmethod
    def of(cls, isa: InstructionSet) -> "Int16Format":
        return cls(isa, WeightType.F32)

    @property
    def name(self) -> str:
        return "INT16"

    @property
    def steps(self) -> int:
        return BLOCK // 2

    @property
    def block_bytes(self) -> int:
        return 4 * self.isa.lanes * self.steps

    def panel_bytes(self, inputs: Any) -> Any:
        return super().panel_bytes(inputs) + 4 * self.isa.lanes

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        floats = rows.view(np.float32)
        length = INT16_ROW_LENGTH - INT16_ROUNDING * floats.shape[1] ** 0.5
        with np.errstate(all="ignore"):
            by_length = np.linalg.norm(floats, axis=1, keepdims=True) / np.float32(length)
            scales = np.maximum(by_length, np.abs(floats).max(axis=1, keepdims=True) / INT16_MAX)
            codes = np.rint(floats / np.maximum(scales, 1e-18)).astype(np.int16)
        words = np.hstack([scales.view(np.uint32), codes.view(np.uint32)])
        return self._across_lanes(words, len(rows), words.shape[1]).tobytes(), scales

    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        raise NotImplementedError("only the matmul of 16-bit integers reads this format")


class BlockFormat(PanelFormat):
    """A quantized type: integer codes, with a scale and perhaps a minimum for each block."""

    can_skew = True

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.type]

    @property
    def dot_bits(self) -> int:
        """Return the width in bits of the numbers that `codes` gives."""
        if levels := self.scheme.levels:
            return max(map(abs, levels)).bit_length() + 1
        return self.scheme.bits

    @property
    def zero_point(self) -> int:
        """Return the offset that `codes` adds to each number. A type with minimums needs none."""
        return 0 if self.scheme.has_minimums else self.isa.dots[self.dot_bits].zero_point

    @property
    def block_size(self) -> int:
        return self.scheme.block

    @property
    def steps(self) -> int:
        return self._coding.steps

    @property
    def block_bytes(self) -> int:
        return self._scale_bytes + self.isa.lanes * self.block_size * self.scheme.bits // 8

    def panel_bytes(self, inputs: Any) -> Any:
        shared = inputs // SUPERBLOCK * self._half_bytes if self.scheme.nested else 0
        return super().panel_bytes(inputs) + shared

    def blocks(self, panel: Pointer, inputs: Value) -> Iterator[BlockLayout]:
        if not self.scheme.nested:
            yield from super().blocks(panel, inputs)
            return
        count = SUPERBLOCK // self.block_size
        for superblock in loop(inputs // SUPERBLOCK):
            start = panel + superblock * self.panel_bytes(SUPERBLOCK)
            shared = self._halves(start)
            for number in loop(count):
                block = start + self._half_bytes + number * self.block_bytes
                yield BlockLayout(superblock * count + number, block, shared)

    def factors(self, block: BlockLayout) -> tuple[Value, ...]:
        """Load the lanes' scales, and then their minimums if the type has any."""
        lanes = self.isa.lanes
        return tuple(
            half * (block.start + which * lanes).load(lanes).to(I32).to(F32)
            for which, half in enumerate(block.shared)
        ) or self._halves(block.start)

    def codes(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        """Load a step's vectors of four codes a lane, each with the index of its first input."""
        lanes, groups = self.isa.lanes, (block.start + self._scale_bytes).view(I32)
        read = self._coding.read(lambda at: (groups + at * lanes).load(lanes), step)
        codes = [(first, words.view(I8)) for first, words in read]
        if table := [level + self.zero_point for level in self.scheme.levels]:
            return [(first, self.isa.look_up(table, indices)) for first, indices in codes]
        return codes

    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        (scales, *minimums), weights = self._factors_of_step(block, step), []
        for first, codes in self.codes(block, step):
            signed = (codes - self.zero_point).view(I32)
            for byte in range(4):
                scaled = (signed << (24 - 8 * byte) >> 24).to(F32) * scales
                weights.append((first + byte, scaled - minimums[0] if minimums else scaled))
        return weights

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        parts = unpack(rows, self.type)
        halves, magnitudes = self._packed_scales(np.ascontiguousarray(parts.halves))
        heads = bytes_by_block(self._across_lanes(halves, len(rows), self._factor_count))
        blocks = self._packed_blocks(parts, len(rows))
        if parts.multipliers is None:
            return np.hstack([heads, blocks]).tobytes(), magnitudes
        return self._superblocks(heads, parts.multipliers, blocks, len(rows)).tobytes(), magnitudes

    def _packed_blocks(self, parts: Unpacked, rows: int) -> ByteArray:
        return self._packed_codes(parts.codes, rows)

    def _superblocks(
        self, heads: ByteArray, own: ByteArray, blocks: ByteArray, rows: int
    ) -> ByteArray:
        """Make superblocks from their halves, their blocks' `own` multipliers, and their codes."""
        multipliers = bytes_by_block(self._across_lanes(own, rows, self._factor_count))
        return np.hstack([heads, np.hstack([multipliers, blocks]).reshape(len(heads), -1)])

    def _factors_of_step(self, block: BlockLayout, step: Index) -> tuple[Value, ...]:
        return self._exact_factors(block)

    def _packed_codes(self, words: NDArray[Any], rows: int) -> ByteArray:
        """Lay out each block's codes, which may be overwritten."""
        if not self.scheme.levels:  # zero points differ by 0 or 128, which is the top bit
            words ^= np.uint32((self.zero_point ^ self.scheme.zero_point) * EACH_BYTE)
        codes = self._across_lanes(words, rows, self.block_size // 4)
        if self.skewed:
            word, lane = np.arange(self.block_size // 4), np.arange(self.isa.lanes)
            codes = codes[:, :, (word[:, None] + lane) % len(word), lane]
        return bytes_by_block(self._coding.write(codes))

    def _exact_factors(self, block: BlockLayout) -> tuple[Value, ...]:
        """Load factors that give the stored weights to the last bit, which `factors` need not."""
        return self.factors(block)

    def _packed_scales(self, stored: ByteArray) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the scales to store, and numbers that are all finite if the weights are."""
        return stored.view(np.float16), stored.view(np.float16)

    @property
    def _coding(self) -> GroupCoding:
        return CODINGS[self.scheme.bits, self.block_size]

    @property
    def _factor_count(self) -> int:
        return 1 + self.scheme.has_minimums

    @property
    def _half_bytes(self) -> int:
        return 2 * self._factor_count * self.isa.lanes

    @property
    def _scale_bytes(self) -> int:
        return self._half_bytes // 2 if self.scheme.nested else self._half_bytes

    def _halves(self, start: Pointer) -> tuple[Value, ...]:
        lanes, halves = self.isa.lanes, start.view(I16)
        places = (halves + which * lanes for which in range(self._factor_count))
        return tuple(self.isa.from_half(place.load(lanes)) for place in places)


class ExponentFormat(BlockFormat):
    """MXFP4, in which a scale is one byte: the exponent of a float32.

    The two that would be subnormal, and stall a processor, become zero. Files give them to blocks
    of zeros, and no weight under them could reach 1e-37.
    """

    def factors(self, block: BlockLayout) -> tuple[Value, ...]:
        return (((block.start.load(self.isa.lanes).to(I32) & 0xFF) << 23).view(F32),)

    def _packed_scales(self, stored: ByteArray) -> tuple[NDArray[Any], NDArray[Any]]:
        exponents = np.maximum(stored, 1) - 1
        with np.errstate(over="ignore"):
            largest = np.ldexp(np.float32(max(self.scheme.levels)), int(exponents.max()) - 127)
        return exponents, largest

    @property
    def _scale_bytes(self) -> int:
        return self.isa.lanes


def bytes_by_block(items: NDArray[Any]) -> ByteArray:
    panels, blocks, *_ = items.shape
    return np.ascontiguousarray(items).reshape(panels * blocks, -1).view(np.uint8)
