"""The layouts of activations: plain rows, or packed and quantized for a matmul's tiles.

For a matmul, each row group is cut into tiles, and a tile holds one record for each block
and row, in that order: first all their numbers, which so stay aligned, and then all their factors.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from outrider.backends.cpu.codes import Index
from outrider.backends.cpu.kernels.row_groups import RowGroups
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import F32, I8, I32
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.maths import nearest_integer
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, maximum, minimum, select
from outrider.system.arrays import round_up
from outrider.weights.blocks import BLOCK

# Keeps rows out of each other's cache sets, and lets a kernel load a vector at a row's very end.
_ROW_PADDING = 16


class ActivationSlot(NamedTuple):
    """The place of `BLOCK` features, from `feature` on, in one of `rows` that are `width` wide."""

    base: Pointer
    rows: RowGroups
    width: Value
    row: Value
    feature: Value


@dataclass(frozen=True)
class PlainRows:
    """Rows of floats, which `row_floats` pads."""

    name = "plain"

    def row_floats(self, width: int) -> int:
        return round_up(width, BLOCK) + _ROW_PADDING

    def store(self, place: ActivationSlot, x: Value) -> None:
        (place.base.view(F32) + place.row * (place.width + _ROW_PADDING) + place.feature).store(x)


class Record(NamedTuple):
    """One block of one row: its numbers, and whatever else is needed to use them."""

    numbers: Pointer
    factors: Pointer


@dataclass(frozen=True)
class Activations:
    """A matmul's input as records of floats."""

    isa: InstructionSet
    block_size: int
    factor_bytes: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return f"float_by_{self.block_size}"

    @property
    def number_bytes(self) -> int:
        return 4 * self.block_size

    @property
    def record_bytes(self) -> int:
        return self.number_bytes + self.factor_bytes

    def row_floats(self, width: int) -> int:
        return width // self.block_size * self.record_bytes // 4

    def tile(self, base: Pointer, width: Value, first_row: Value) -> Pointer:
        return base + first_row * (width // self.block_size) * self.record_bytes

    def record(
        self, tile: Pointer, height: Index, width: Value, row: Index, block: Value
    ) -> Record:
        blocks = width // self.block_size
        numbers = tile + block * height * self.number_bytes
        factors = tile + blocks * height * self.number_bytes + block * height * self.factor_bytes
        return Record(numbers + row * self.number_bytes, factors + row * self.factor_bytes)

    def store(self, place: ActivationSlot, x: Value) -> None:
        row_group = place.rows.of_row(place.row)
        within = (place.row - row_group.first) % self.isa.tile.rows
        first_row = place.row - within
        height = minimum(row_group.first + row_group.height - first_row, self.isa.tile.rows)
        tile = self.tile(place.base, place.width, first_row)
        for first in range(0, BLOCK, self.block_size):
            block = (place.feature + first) // self.block_size
            record = self.record(tile, height, place.width, within, block)
            self._write(record, x.pick(range(first, first + self.block_size)))

    def _write(self, record: Record, x: Value) -> None:
        record.numbers.view(F32).store(x)


@dataclass(frozen=True)
class Int8Activations(Activations):
    """A matmul's input as records of bytes from -127 to 127.

    A record's factors are its scale, the dot product's correction, and its negated, scaled sum.
    For skewed panels the bytes are repeated, so that a load can wrap around.
    """

    weight_bits: int
    factor_bytes = 12

    @property
    def dot(self) -> DotProduct:
        return self.isa.dots[self.weight_bits]

    @property
    def name(self) -> str:
        return f"int8_for_q{self.weight_bits}"

    @property
    def number_bytes(self) -> int:
        return self.block_size + 4 * self.isa.lanes * self.isa.tile.skewed

    def four_numbers(self, record: Record, first: Index) -> Value:
        """Load each lane's four activations, of which lane 0's begin at input `first`."""
        words, lanes = (record.numbers + first).view(I32), self.isa.lanes
        return (words.load(lanes) if self.isa.tile.skewed else words[0].spread(lanes)).view(I8)

    def scale(self, record: Record) -> Value:
        return record.factors.view(F32)[0]

    def correction(self, record: Record) -> Value:
        return record.factors.view(I32)[1].spread(self.isa.lanes)

    def negated_sum(self, record: Record) -> Value:
        return record.factors.view(F32)[2]

    def _write(self, record: Record, x: Value) -> None:
        sizes = abs(x)
        if self.dot.bounds_pairs:  # rounding can take a pair from 127 to 128, and no further
            sizes = maximum(sizes, abs(x + x.pick(lane ^ 1 for lane in range(x.lanes))))
        largest = sizes.max()
        numbers = nearest_integer(x * select(largest > 1e-30, 127.0 / largest, 0.0))
        for start in range(0, self.number_bytes, self.block_size):
            (record.numbers + start).store(numbers.to(I8))
        scale, negated_sum = largest / 127.0, -numbers.sum()
        record.factors.view(F32)[0] = scale
        record.factors.view(I32)[1] = self.dot.zero_point * negated_sum
        record.factors.view(F32)[2] = scale * negated_sum.to(F32)


Layout = PlainRows | Activations
