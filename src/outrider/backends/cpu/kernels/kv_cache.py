"""The layout of keys and values in a page, and the kernels that store them.

In a page, each layer and KV head has its keys as [feature][token], so that one vector scores
several tokens, and then its values as [token][feature]. Hidden states are laid out like values.

In 8 bits, a head's scales follow as floats: the keys' as [block of features][token], and then one
for each token's value. Keys have several, since a few of their features can be far larger than the
rest. No scale is shared between tokens, so what is stored never depends on the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import ir

from outrider.api.config import PAGE_TOKENS
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import nearest_integer
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value, constant, lane_numbers, maximum, minimum, select
from outrider.system.arrays import ceil_div, round_up
from outrider.weights.blocks import BLOCK

_LARGEST_HALF = 65504.0
_LARGEST_CODE = 127.0
KEY_BLOCK = 32
# A head's share of a page is a multiple of this.
_COPIED_BYTES = 2 * PAGE_TOKENS

# The words that describe each row of a batch. The last three of these six are positions.
POSITION, PAGE_TABLE, WINDOW_TABLE, SEGMENT_FIRST, SEGMENT_LAST, BEFORE_ANCHOR = range(6)
# The row of the RoPE table at which the sequence's position 0 lies.
ROPE_OFFSET = 6
# The position whose slot holds the row's state. Only for a leaf is that not its own.
STORED_AT = 7
ROW_WORDS = 8


@dataclass(frozen=True)
class KvFormat:
    """The floats that state is kept in. With `int8`, keys and values are codes instead.

    The rest stays in floats: recurrent layers would carry their inputs' rounding along for ever,
    and a hidden state has features that are too large to share a scale.
    """

    isa: InstructionSet
    name: str
    element_bytes: int
    int8: bool = False

    @property
    def heads_name(self) -> str:
        return "int8" if self.int8 else self.name

    @property
    def head_element_bytes(self) -> int:
        return 1 if self.int8 else self.element_bytes

    @property
    def element(self) -> ir.Type:
        return F32 if self.element_bytes == 4 else I16

    def head_bytes(self, head_size: int) -> int:
        """Return one KV head's share of a page. Values are padded to whole vectors."""
        elements = head_size + round_up(head_size, self.isa.lanes)
        scales = ceil_div(head_size, KEY_BLOCK) + 1 if self.int8 else 0
        return PAGE_TOKENS * (elements * self.head_element_bytes + 4 * scales)

    def encode(self, x: Value) -> Value:
        if self.element is F32:
            return x
        return self.isa.to_half(minimum(maximum(x, -_LARGEST_HALF), _LARGEST_HALF))

    def load(self, source: Pointer) -> Value:
        stored = source.load(self.isa.lanes)
        return self.isa.from_half(stored) if source.element is I16 else stored.to(F32)


def kv_format(isa: InstructionSet, full_precision: bool, int8: bool = False) -> KvFormat:
    return KvFormat(isa, "f32", 4, int8) if full_precision else KvFormat(isa, "f16", 2, int8)


@dataclass(frozen=True)
class KvHead:
    """Where one KV head of one sequence keeps its keys and values.

    The `own_page`, if there is one, stands in for the one at `own_index` in the page table.
    """

    kv: KvFormat
    base: Pointer
    pages: Pointer
    page_bytes: Value
    size: Value
    own_page: Pointer | None = None
    own_index: Value | None = None

    @property
    def value_stride(self) -> Value:
        return (self.size + (self.kv.isa.lanes - 1)) & -self.kv.isa.lanes

    def key(self, position: Value) -> Pointer:
        """Point at a key's first feature. The next ones lie `PAGE_TOKENS` apart."""
        return self.page_of(position) + position % PAGE_TOKENS

    def value(self, position: Value) -> Pointer:
        values = self.page_of(position) + self.size * PAGE_TOKENS
        return values + position % PAGE_TOKENS * self.value_stride

    def key_scale(self, position: Value, feature: Value) -> Pointer:
        """Point at the scale of a key's feature. The next tokens' follow it."""
        scales = self.page_of(position) + (self.size + self.value_stride) * PAGE_TOKENS
        return scales.view(F32) + feature // KEY_BLOCK * PAGE_TOKENS + position % PAGE_TOKENS

    def value_scale(self, position: Value) -> Pointer:
        """Point at a value's scale, which lies where that of one more block of the key would."""
        return self.key_scale(position, self.size + (KEY_BLOCK - 1))

    def page_of(self, position: Value) -> Pointer:
        page = self.base + self.pages[position // PAGE_TOKENS] * self.page_bytes
        if self.own_page is not None and self.own_index is not None:
            is_own = self.own_index.equals(position // PAGE_TOKENS)
            page = Pointer.at(select(is_own, self.own_page.address, page.address), I8)
        return page.view(I8 if self.kv.int8 else self.kv.element)


def with_leaf_in_place(
    head: KvHead, position: Value, stored_at: Value, scratch: Pointer, head_bytes: Value
) -> KvHead:
    """Return the head as a row sees it. A leaf gets a copy of its page, with itself in its slot.

    So attention adds the leaf's key and value just where plain decoding would, to the same bits.
    """
    is_leaf = stored_at > position
    seen = replace(head, own_page=scratch, own_index=select(is_leaf, position // PAGE_TOKENS, -1))
    with when(is_leaf):
        page = head.page_of(position).view(I8)
        for at in loop(head_bytes, step=_COPIED_BYTES):
            (scratch + at).store((page + at).load(_COPIED_BYTES))
        _copy_slot(head, stored_at, seen, position)
    return seen


def copy_kv_slot(
    kv: KvFormat,
    task: Task,
    *,
    pages: Ints,
    places: Ints,
    pool: ByteRows,
    head_bytes: Int,
    head_size: Int,
) -> None:
    """Copy one KV head for each item, from the first of two `pages` and `places` to the second."""
    for index in task.items():
        head = KvHead(kv, pool.base + index * head_bytes, pages, pool.stride, head_size)
        _copy_slot(head, places[0], head, PAGE_TOKENS + places[1])


def _copy_slot(source: KvHead, position: Value, target: KvHead, to: Value) -> None:
    lanes, size = source.kv.isa.lanes, source.size
    key, new_key = source.key(position), target.key(to)
    for element in loop(size * PAGE_TOKENS, step=PAGE_TOKENS):
        new_key[element] = key[element]
    value, new_value = source.value(position), target.value(to)
    for feature in loop(size, step=lanes):
        (new_value + feature).store((value + feature).load(lanes))
    if source.kv.int8:  # The last of these is the value's scale.
        for feature in loop(size + KEY_BLOCK, step=KEY_BLOCK):
            target.key_scale(to, feature).store(source.key_scale(position, feature)[0])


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
    scratch: FloatRows,
) -> None:
    """Store one KV head of one row for each item. `table_word` picks the row's page table."""
    lanes = kv.isa.lanes
    for item in task.items():
        index, row = item // rows[0], item % rows[0]
        words = row_table + row * ROW_WORDS
        position, pages = words[STORED_AT], page_tables + words[table_word]
        head = KvHead(kv, pool.base + index * head_bytes, pages, pool.stride, head_size)

        key, key_slot = keys[row] + index * head_size, head.key(position)
        rope_row = words[ROPE_OFFSET] + words[POSITION]
        cos_sin = CosSin(rope_table + rope_row * rotary_size, rotary_size)
        turned = apply_rope(lanes, key, cos_sin, head_size)
        if kv.int8:  # A scale needs its whole block, which RoPE yields in pieces.
            for feature, count, x in turned:
                (scratch[task.thread] + feature).store_first(count, x)
            for block in loop(head_size, step=KEY_BLOCK):
                source, size = scratch[task.thread] + block, minimum(head_size - block, KEY_BLOCK)
                scale = head.key_scale(position, block)
                for feature, codes in _quantize(lanes, source, size, scale):
                    _store_key(key_slot, block + feature, size - feature, codes)
        else:
            for feature, count, x in turned:
                _store_key(key_slot, feature, count, kv.encode(x))

        value, value_slot = values[row] + index * head_size, head.value(position)
        if kv.int8:
            for feature, codes in _quantize(lanes, value, head_size, head.value_scale(position)):
                (value_slot + feature).store(codes)
        else:
            for feature in loop(head_size, step=lanes):
                (value_slot + feature).store(kv.encode((value + feature).load(lanes)))


def _store_key(slot: Pointer, feature: Value, count: Value, encoded: Value) -> None:
    for lane in range(encoded.lanes):
        with when(count > lane):
            slot[(feature + lane) * PAGE_TOKENS] = encoded[lane]


def _quantize(lanes: int, x: Pointer, size: Value, scale: Pointer) -> Iterator[tuple[Value, Value]]:
    """Store the scale of `size` floats, and yield each vector of codes after its first feature."""

    def vector(feature: Value) -> Value:
        inside = lane_numbers(lanes) < (size - feature).to(I32)
        return select(inside, (x + feature).load(lanes), 0.0)

    # Compared as integers, a NaN is the largest of all, and so lives on in the scale.
    bits = Variable(constant(0, I32, lanes))
    for feature in loop(size, step=lanes):
        bits.value = maximum(bits.value, abs(vector(feature)).view(I32))
    largest = bits.value.max().view(F32)
    scale.store(largest / _LARGEST_CODE)
    inverse = select(largest > 1e-30, _LARGEST_CODE / largest, 0.0)
    for feature in loop(size, step=lanes):
        yield feature, nearest_integer(vector(feature) * inverse).to(I8)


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


def rotate(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    heads: Int,
    size: Int,
    shift: Int,
    rope_table: Floats,
    rotary_size: Int,
    row_table: Ints,
    out: FloatRows,
) -> None:
    """Apply RoPE to one head of one row for each item."""
    for item in task.items():
        row, first = item // heads, item % heads * size
        words = row_table + row * ROW_WORDS
        rope_row = words[ROPE_OFFSET] + maximum(words[POSITION] + shift, 0)
        cos_sin = CosSin(rope_table + rope_row * rotary_size, rotary_size)
        for feature, count, turned in apply_rope(isa.lanes, x[row] + first, cos_sin, size):
            (out[row] + first + feature).store_first(count, turned)


def hidden_bytes(kv: KvFormat, size: int) -> int:
    """Return the share of a page of `size` features for each token, padded to whole blocks."""
    return PAGE_TOKENS * round_up(size, BLOCK) * kv.element_bytes


def store_hidden(
    kv: KvFormat,
    task: Task,
    *,
    x: FloatRows,
    width: Int,
    row_table: Ints,
    table_word: Int,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Store one row for each item. `width` is a whole number of blocks."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages = page_tables + words[table_word]
        slot = hidden_slot(kv, pool, pages, width, words[STORED_AT])
        for feature in loop(width, step=kv.isa.lanes):
            (slot + feature).store(kv.encode((x[row] + feature).load(kv.isa.lanes)))


def load_hidden(
    kv: KvFormat,
    task: Task,
    *,
    out: FloatRows,
    back: Int,
    width: Int,
    row_table: Ints,
    table_word: Int,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Load the entry `back` positions before one row's for each item, or zeros before 0."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages, before = page_tables + words[table_word], words[POSITION] - back
        slot = hidden_slot(kv, pool, pages, width, maximum(before, 0))
        for feature in loop(width, step=kv.isa.lanes):
            (out[row] + feature).store(select(before < 0, 0.0, kv.load(slot + feature)))


def hidden_slot(
    kv: KvFormat, pool: Strided, pages: Pointer, width: Value, position: Value
) -> Pointer:
    page = pool[pages[position // PAGE_TOKENS]]
    return page.view(kv.element) + position % PAGE_TOKENS * width
