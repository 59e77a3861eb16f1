"""A matrix product's input, laid out for its tiles.

Rows are grouped into tiles, and a tile holds one record for each block and row, in that order:
first all their numbers, which so stay aligned, and then all their factors.
The kernels that write the records also do the small op that comes before the product.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from outrider.backends.cpu.formats import Index
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import F32, I8, I32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Float, Floats, Int, Ints, Task
from outrider.jit.maths import exp, nearest_integer
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, maximum, minimum, select, sqrt
from outrider.weights.quantization import BLOCK


class Record(NamedTuple):
    """One block of one row: its numbers, and whatever else is needed to use them."""

    numbers: Pointer
    factors: Pointer


@dataclass(frozen=True)
class Activations:
    """Records of 32 floats."""

    isa: InstructionSet
    factor_bytes: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return "float"

    @property
    def number_bytes(self) -> int:
        return 4 * BLOCK

    @property
    def record_bytes(self) -> int:
        return self.number_bytes + self.factor_bytes

    def tile(self, base: Pointer, blocks: Value, first_row: Value) -> Pointer:
        return base + first_row * blocks * self.record_bytes

    def record_in(
        self, tile: Pointer, height: Index, blocks: Value, row: Index, block: Value
    ) -> Record:
        numbers = tile + block * height * self.number_bytes
        factors = tile + blocks * height * self.number_bytes + block * height * self.factor_bytes
        return Record(numbers + row * self.number_bytes, factors + row * self.factor_bytes)

    def record(self, base: Pointer, rows: Value, blocks: Value, row: Value, block: Value) -> Record:
        within = row % self.isa.tile.rows
        height = minimum(rows - (row - within), self.isa.tile.rows)
        return self.record_in(self.tile(base, blocks, row - within), height, blocks, within, block)

    def write(self, record: Record, x: Value) -> None:
        record.numbers.view(F32).store(x)


@dataclass(frozen=True)
class Int8Activations(Activations):
    """Records of 32 bytes from -127 to 127, with their scale and the dot product's correction.

    For skewed panels the bytes stand twice in a row, so that a load can wrap around.
    """

    weight_bits: int
    factor_bytes = 8

    @property
    def dot(self) -> DotProduct:
        return self.isa.dots[self.weight_bits]

    @property
    def name(self) -> str:
        return f"int8_for_q{self.weight_bits}"

    @property
    def number_bytes(self) -> int:
        return 2 * BLOCK if self.isa.tile.skewed else BLOCK

    def write(self, record: Record, x: Value) -> None:
        sizes = abs(x)
        if self.dot.bounds_pairs:  # rounding can take a pair from 127 to 128, and no further
            sizes = maximum(sizes, abs(x + x.pick(lane ^ 1 for lane in range(BLOCK))))
        largest = sizes.max()
        numbers = nearest_integer(x * select(largest > 1e-30, 127.0 / largest, 0.0))
        for start in range(0, self.number_bytes, BLOCK):
            (record.numbers + start).store(numbers.to(I8))
        record.factors.view(F32)[0] = largest / 127.0
        record.factors.view(I32)[1] = -self.dot.zero_point * numbers.sum()

    def four_numbers(self, record: Record, first: Index) -> Value:
        """For each lane, the four bytes that go with lane 0's from input `first` on."""
        words, lanes = (record.numbers + first).view(I32), self.isa.lanes
        return words.load(lanes) if self.isa.tile.skewed else words[0].spread(lanes)

    def scale(self, record: Record) -> Value:
        return record.factors.view(F32)[0]

    def correction(self, record: Record) -> Value:
        return record.factors.view(I32)[1].spread(self.isa.lanes)


def copy(
    layout: Activations,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    rows: Ints,
    blocks: Int,
    out: Bytes,
) -> None:
    for row, block in _cells(task, rows[0]):
        values = (x + row * stride + block * BLOCK).load(BLOCK)
        layout.write(layout.record(out, rows[0], blocks, row, block), values)


def swiglu(
    layout: Activations,
    task: Task,
    *,
    gate: Floats,
    gate_stride: Int,
    up: Floats,
    up_stride: Int,
    rows: Ints,
    blocks: Int,
    out: Bytes,
) -> None:
    for row, block in _cells(task, rows[0]):
        g = (gate + row * gate_stride + block * BLOCK).load(BLOCK)
        u = (up + row * up_stride + block * BLOCK).load(BLOCK)
        gated = g / (1.0 + exp(layout.isa, -g)) * u
        layout.write(layout.record(out, rows[0], blocks, row, block), gated)


def rms_norm(
    layout: Activations,
    task: Task,
    *,
    x: Floats,
    stride: Int,
    weight: Floats,
    width: Int,
    epsilon: Float,
    rows: Ints,
    blocks: Int,
    out: Bytes,
) -> None:
    """An item is a row. Features past `width` are zero."""
    for row in task.items():
        features = x + row * stride
        squares = Variable(constant(0, F32, BLOCK))
        for block in loop(blocks):
            values = (features + block * BLOCK).load(BLOCK)
            squares.value += values * values
        scale = 1.0 / sqrt(squares.value.sum() / width.to(F32) + epsilon)
        for block in loop(blocks):
            values, gains = ((p + block * BLOCK).load(BLOCK) for p in (features, weight))
            record = layout.record(out, rows[0], blocks, row, block)
            layout.write(record, values * scale * gains)


def gather_rows(
    task: Task, *, x: Floats, stride: Int, indices: Ints, blocks: Int, out: Floats, out_stride: Int
) -> None:
    for row in task.items():
        source, target = x + indices[row] * stride, out + row * out_stride
        for block in loop(blocks):
            (target + block * BLOCK).store((source + block * BLOCK).load(BLOCK))


def _cells(task: Task, rows: Value) -> Iterator[tuple[Value, Value]]:
    """An item is one block of one row, in the order of the records."""
    for item in task.items():
        yield item % rows, item // rows
