"""A matrix product's input, laid out for its tiles.

Rows are grouped into tiles, and a tile holds one record for each block and row, in that order.
The kernels that write the records also do the small op that comes before the product.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import F32, I8, I32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Float, Floats, Int, Ints, Task
from outrider.jit.maths import exp, nearest_integer
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, minimum, select, sqrt
from outrider.weights.quantization import BLOCK


@dataclass(frozen=True)
class Activations:
    """Records of 32 floats."""

    isa: InstructionSet

    @property
    def name(self) -> str:
        return "float"

    @property
    def record_bytes(self) -> int:
        return 4 * BLOCK

    def tile(self, base: Pointer, blocks: Value, first_row: Value) -> Pointer:
        return base + first_row * blocks * self.record_bytes

    def record(
        self, base: Pointer, rows: Value, blocks: Value, row: Value, block: Value
    ) -> Pointer:
        within = row % self.isa.tile_rows
        height = minimum(rows - (row - within), self.isa.tile_rows)
        return self.tile(base, blocks, row - within) + (block * height + within) * self.record_bytes

    def write(self, record: Pointer, x: Value) -> None:
        record.view(F32).store(x)


@dataclass(frozen=True)
class Int8Activations(Activations):
    """Records of 32 bytes from -127 to 127, their scale, and the dot product's correction."""

    weight_bits: int

    @property
    def dot(self) -> DotProduct:
        return self.isa.dots[self.weight_bits]

    @property
    def name(self) -> str:
        return f"int8_for_q{self.weight_bits}"

    @property
    def record_bytes(self) -> int:
        return BLOCK + 8

    def write(self, record: Pointer, x: Value) -> None:
        largest = abs(x).max()
        numbers = nearest_integer(x * select(largest > 1e-30, 127.0 / largest, 0.0))
        record.store(numbers.to(I8))
        (record + BLOCK).view(F32)[0] = largest / 127.0
        (record + BLOCK).view(I32)[1] = -self.dot.zero_point * numbers.sum()

    def four_numbers(self, record: Pointer, first: Value) -> Value:
        """The same four bytes in every lane."""
        return (record + first).view(I32)[0].spread(self.isa.lanes).view(I8)

    def scale(self, record: Pointer) -> Value:
        return (record + BLOCK).view(F32)[0]

    def correction(self, record: Pointer) -> Value:
        return (record + BLOCK).view(I32)[1].spread(self.isa.lanes)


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
