"""The layouts of activations: plain rows, or packed and quantized for a matmul's tiles.

For a matmul, each row group is cut into tiles, and a tile holds one record for each block
and row, in that order: first all their numbers, which so stay aligned, and then all their factors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from outrider.backends.cpu.codes import SKEWED_ORDER, Index
from outrider.backends.cpu.kernels.row_groups import RowGroups
from outrider.jit.dot_products import DotProduct, NeonMatrixDot
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.maths import nearest_integer
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, maximum, minimum, select
from outrider.system.arrays import round_up
from outrider.weights.blocks import BLOCK

# Keeps rows out of each other's cache sets, and lets a kernel load a vector at a row's very end.
_ROW_PADDING = 16


# Stores `BLOCK` features of one row, given the number of the first.
RowWriter = Callable[[Value, Value], None]


@dataclass(frozen=True)
class PlainRows:
    """Rows of floats, which `row_floats` pads."""

    name = "plain"

    def row_floats(self, width: int) -> int:
        return round_up(width, BLOCK) + _ROW_PADDING

    def writer(self, base: Pointer, rows: RowGroups, width: Value, row: Value) -> RowWriter:
        return lambda feature, x: (base.view(F32) + row * (width + _ROW_PADDING) + feature).store(x)


class Record(NamedTuple):
    """One block of one row, in a tile of `height`: its numbers, and what is needed to use them."""

    numbers: Pointer
    factors: Pointer
    height: Index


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
    def run_bytes(self) -> int:
        """Count the bytes of a row's numbers that lie together, before the next row's."""
        return self.number_bytes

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
        return Record(numbers + row * self.run_bytes, factors + row * self.factor_bytes, height)

    def writer(self, base: Pointer, rows: RowGroups, width: Value, row: Value) -> RowWriter:
        row_group = rows.of_row(row)
        within = (row - row_group.first) % self.isa.tile.rows
        height = minimum(row_group.first + row_group.height - (row - within), self.isa.tile.rows)
        tile = self.tile(base, width, row - within)

        def write(feature: Value, x: Value) -> None:
            for first in range(0, BLOCK, self.block_size):
                block = (feature + first) // self.block_size
                record = self.record(tile, height, width, within, block)
                self._write(record, x.pick(range(first, first + self.block_size)))

        return write

    def _write(self, record: Record, x: Value) -> None:
        record.numbers.view(F32).store(x)


@dataclass(frozen=True)
class Int8Activations(Activations):
    """A matmul's input as records of bytes from -127 to 127.

    A record's factors are its scale, the dot product's correction, and its negated, scaled sum.
    For skewed panels the bytes are repeated, so that a load can wrap around. For `smmla`
    the tile's rows take turns, eight bytes at a time.
    """

    weight_bits: int
    factor_bytes = 12

    @property
    def dot(self) -> DotProduct:
        return self.isa.dots[self.weight_bits]

    @property
    def name(self) -> str:
        return f"int8_by_{self.block_size}_for_q{self.weight_bits}"

    @property
    def number_bytes(self) -> int:
        return self.block_size + 4 * self.isa.lanes * self.isa.tile.skewed

    @property
    def run_bytes(self) -> int:
        return 8 if isinstance(self.dot, NeonMatrixDot) else self.number_bytes

    def numbers_by_four(self, record: Record) -> Iterator[Value]:
        """Yield each four activations in every lane, picked from a vector, as `sdot` can do."""
        size = min(self.run_bytes, 16)
        for first in range(0, self.block_size, size):
            words = self._at(record, first).view(I32).load(size // 4)
            yield from (words.pick([word] * self.isa.lanes).view(I8) for word in range(size // 4))

    def numbers_of_two(self, record: Record) -> list[Value]:
        """Load vectors with a run of this row's activations, and then a run of the next row's."""
        starts = range(0, self.block_size, self.run_bytes)
        return [self._at(record, first).load(2 * self.run_bytes) for first in starts]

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

    def _input_at(self, byte: int) -> int:
        return byte

    def _at(self, record: Record, byte: int) -> Pointer:
        within = byte % self.run_bytes
        return record.numbers + record.height * (byte - within) + within

    def _write(self, record: Record, x: Value) -> None:
        sizes = abs(x)
        if self.dot.bounds_pairs:  # rounding can take a pair from 127 to 128, and no further
            sizes = maximum(sizes, abs(x + x.pick(lane ^ 1 for lane in range(x.lanes))))
        largest = sizes.max()
        numbers = nearest_integer(x * select(largest > 1e-30, 127.0 / largest, 0.0))
        size = min(self.run_bytes, self.block_size)
        for start in range(0, self.number_bytes, size):
            run = (self._input_at(at % self.block_size) for at in range(start, start + size))
            self._at(record, start).store(numbers.to(I8).pick(run))
        record.factors.view(F32)[0] = scale = largest / 127.0
        self._write_sums(record, numbers, scale)

    def _write_sums(self, record: Record, numbers: Value, scale: Value) -> None:
        negated_sum = -numbers.sum()
        record.factors.view(I32)[1] = self.dot.zero_point * negated_sum
        record.factors.view(F32)[2] = scale * negated_sum.to(F32)


class HalvedActivations(Int8Activations):
    """For the types of under four bits. A record's factors are its scale and its halves' sums."""

    factor_bytes = 8

    @property
    def name(self) -> str:
        return "int8_in_halves"

    def numbers_by_four(self, record: Record) -> Iterator[Value]:
        if self.isa.tile.holds_codes:
            return super().numbers_by_four(record)
        return (self.four_numbers(record, self._input_at(first)) for first in range(0, BLOCK, 4))

    def sums(self, record: Record) -> Value:
        """Load the sums of both halves into every lane, with 16 bits for each."""
        return record.factors.view(I32)[1].spread(self.isa.lanes)

    def _input_at(self, byte: int) -> int:
        return 4 * SKEWED_ORDER[byte // 4] + byte % 4 if self.isa.tile.skewed else byte

    def _write_sums(self, record: Record, numbers: Value, scale: Value) -> None:
        for half, first in enumerate((0, self.block_size // 2)):
            inputs = numbers.pick(range(first, first + self.block_size // 2))
            record.factors.view(I16)[2 + half] = inputs.sum().to(I16)


Layout = PlainRows | Activations
