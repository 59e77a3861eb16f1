"""The layout of keys and values in a page, and the kernels that store them.

In a page, each layer and KV head has its keys as [feature][token], so that one vector scores
several tokens, and then its values as [token][feature]. Hidden states are laid out like values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from outrider.api.config import PAGE_TOKENS
from outrider.jit.emitter import F32, I16
from outrider.jit.flow import loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, FloatRows, Floats, Int, Ints, Task
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value, maximum, minimum, select
from outrider.system.arrays import round_up

_LARGEST_HALF = 65504.0

# The words that describe each row of a batch. The last three of these six are positions.
POSITION, PAGE_TABLE, WINDOW_TABLE, SEGMENT_FIRST, SEGMENT_LAST, BEFORE_ANCHOR = range(6)
# The row of the RoPE table at which the sequence's position 0 lies.
ROPE_OFFSET = 6
ROW_WORDS = 7


@dataclass(frozen=True)
class KvFormat:
    isa: InstructionSet
    name: str
    element_bytes: int

    @property
    def element(self) -> ir.Type:
        return F32 if self.element_bytes == 4 else I16

    def head_bytes(self, head_size: int) -> int:
        """Return one KV head's share of a page. Values are padded to whole vectors."""
        return PAGE_TOKENS * (head_size + round_up(head_size, self.isa.lanes)) * self.element_bytes

    def encode(self, x: Value) -> Value:
        if self.element is F32:
            return x
        return self.isa.to_half(minimum(maximum(x, -_LARGEST_HALF), _LARGEST_HALF))

    def load(self, source: Pointer) -> Value:
        stored = source.load(self.isa.lanes)
        return stored if self.element is F32 else self.isa.from_half(stored)


@dataclass(frozen=True)
class KvHead:
    """Where one KV head of one sequence keeps its keys and values."""

    kv: KvFormat
    base: Pointer
    pages: Pointer
    page_bytes: Value
    size: Value

    @property
    def value_stride(self) -> Value:
        return (self.size + (self.kv.isa.lanes - 1)) & -self.kv.isa.lanes

    def key(self, position: Value) -> Pointer:
        """Point at a key's first feature. The next ones lie `PAGE_TOKENS` apart."""
        return self._page(position) + position % PAGE_TOKENS

    def value(self, position: Value) -> Pointer:
        values = self._page(position) + self.size * PAGE_TOKENS
        return values + position % PAGE_TOKENS * self.value_stride

    def _page(self, position: Value) -> Pointer:
        page = self.pages[position // PAGE_TOKENS]
        return (self.base + page * self.page_bytes).view(self.kv.element)


class CosSin(NamedTuple):
    """One position's RoPE cosines and then its sines, for a head's first `size` features."""

    table: Pointer
    size: Value


def store_kv(
    kv: KvFormat,
    task: Task,
    *,
    keys: FloatRows,
    values: FloatRows,
    rope_table: Floats,
    rotary_size: Int,
    rows: Ints,
    row_table: Ints,
    table_word: Int,
    page_tables: Ints,
    pool: ByteRows,
    head_bytes: Int,
    head_size: Int,
) -> None:
    """Store one KV head of one row for each item. `table_word` picks the row's page table."""
    lanes = kv.isa.lanes
    for item in task.items():
        index, row = item // rows[0], item % rows[0]
        position = row_table[row * ROW_WORDS + POSITION]
        pages = page_tables + row_table[row * ROW_WORDS + table_word]
        head = KvHead(kv, pool.base + index * head_bytes, pages, pool.stride, head_size)

        key, key_slot = keys[row] + index * head_size, head.key(position)
        rope_row = row_table[row * ROW_WORDS + ROPE_OFFSET] + position
        cos_sin = CosSin(rope_table + rope_row * rotary_size, rotary_size)
        for feature, count, x in apply_rope(lanes, key, cos_sin, head_size):
            encoded = kv.encode(x)
            for lane in range(lanes):
                with when(count > lane):
                    key_slot[(feature + lane) * PAGE_TOKENS] = encoded[lane]

        value, value_slot = values[row] + index * head_size, head.value(position)
        for feature in loop(head_size, step=lanes):
            (value_slot + feature).store(kv.encode((value + feature).load(lanes)))


def apply_rope(
    lanes: int, x: Pointer, cos_sin: CosSin, size: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Apply RoPE to a head, and yield each vector after its first feature and its lanes in use."""
    half = cos_sin.size >> 1
    for pair in loop(half, step=lanes):
        cos, sin = (cos_sin.table + pair).load(lanes), (cos_sin.table + half + pair).load(lanes)
        first, second = (x + pair).load(lanes), (x + half + pair).load(lanes)
        yield pair, half - pair, first * cos - second * sin
        yield half + pair, half - pair, second * cos + first * sin
    for feature in loop(size, start=cos_sin.size, step=lanes):
        yield feature, size - feature, (x + feature).load(lanes)


def store_hidden(
    kv: KvFormat,
    task: Task,
    *,
    x: FloatRows,
    width: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Store one row at its position for each item. `width` is a whole number of blocks."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages = page_tables + words[PAGE_TABLE]
        slot = _hidden_slot(kv, pool, pages, width, words[POSITION])
        for feature in loop(width, step=kv.isa.lanes):
            (slot + feature).store(kv.encode((x[row] + feature).load(kv.isa.lanes)))


def load_hidden(
    kv: KvFormat,
    task: Task,
    *,
    out: FloatRows,
    width: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Load the entry before one row's position for each item, or zeros at position 0."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages, before = page_tables + words[PAGE_TABLE], words[POSITION] - 1
        slot = _hidden_slot(kv, pool, pages, width, maximum(before, 0))
        for feature in loop(width, step=kv.isa.lanes):
            (out[row] + feature).store(select(before < 0, 0.0, kv.load(slot + feature)))


def _hidden_slot(
    kv: KvFormat, pool: Strided, pages: Pointer, width: Value, position: Value
) -> Pointer:
    page = pool[pages[position // PAGE_TOKENS]]
    return page.view(kv.element) + position % PAGE_TOKENS * width
