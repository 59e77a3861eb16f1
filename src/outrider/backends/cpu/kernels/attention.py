"""Rotary embedding and causal attention over paged keys and values.

In a page, each layer and KV head has its keys as [feature][token], so that one vector scores
several tokens, and then its values as [token][feature]. A query visits its own positions in
order, and no other slot reaches its result, whichever queries share the sweep.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from outrider.core.arrays import round_up
from outrider.core.batch import PAGE_TOKENS
from outrider.jit.emitter import F32, I8, I16, I32
from outrider.jit.flow import Variable, loop, out_of_line, specialized, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Bytes, Floats, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, lane_numbers, maximum, minimum, select, sqrt

_LARGEST_HALF = 65504.0
_VECTORS_PER_SWEEP = 4
_PAGES_AHEAD = 2

# The words that describe each row of a batch, and each span of rows that attend together.
ROW_WORDS, POSITION, PAGE_TABLE = 2, 0, 1
SPAN_WORDS, FIRST_ROW, HEIGHT = 2, 0, 1


@dataclass(frozen=True)
class KvFormat:
    isa: InstructionSet
    name: str
    element_bytes: int

    @property
    def element(self) -> ir.Type:
        return F32 if self.element_bytes == 4 else I16

    def head_bytes(self, head_size: int) -> int:
        """One KV head's share of a page. Values are padded to whole vectors."""
        return PAGE_TOKENS * (head_size + round_up(head_size, self.isa.lanes)) * self.element_bytes

    def encode(self, x: Value) -> Value:
        if self.element is F32:
            return x
        return self.isa.to_half(minimum(maximum(x, -_LARGEST_HALF), _LARGEST_HALF))

    def load(self, source: Pointer) -> Value:
        stored = source.load(self.isa.lanes)
        return stored if self.element is F32 else self.isa.from_half(stored)


@dataclass(frozen=True)
class _Head:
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
        """The first feature. The next ones lie `PAGE_TOKENS` apart."""
        return self._page(position) + position % PAGE_TOKENS

    def value(self, position: Value) -> Pointer:
        values = self._page(position) + self.size * PAGE_TOKENS
        return values + position % PAGE_TOKENS * self.value_stride

    def _page(self, position: Value) -> Pointer:
        page = self.pages[position // PAGE_TOKENS]
        return (self.base + page * self.page_bytes).view(self.kv.element)


def store_kv(
    kv: KvFormat,
    task: Task,
    *,
    keys: Floats,
    key_stride: Int,
    values: Floats,
    value_stride: Int,
    rotations: Floats,
    rows: Ints,
    row_table: Ints,
    page_tables: Ints,
    pool: Bytes,
    page_bytes: Int,
    head_bytes: Int,
    head_size: Int,
) -> None:
    """An item is one KV head of one row."""
    lanes = kv.isa.lanes
    for item in task.items():
        index, row = item // rows[0], item % rows[0]
        position = row_table[row * ROW_WORDS + POSITION]
        pages = page_tables + row_table[row * ROW_WORDS + PAGE_TABLE]
        head = _Head(kv, pool + index * head_bytes, pages, page_bytes, head_size)

        key, key_slot = keys + row * key_stride + index * head_size, head.key(position)
        for feature, count, rotated in _rotated(lanes, key, rotations, position, head_size):
            encoded = kv.encode(rotated)
            for lane in range(lanes):
                with when(count > lane):
                    key_slot[(feature + lane) * PAGE_TOKENS] = encoded[lane]

        value, value_slot = values + row * value_stride + index * head_size, head.value(position)
        for feature in loop(head_size, step=lanes):
            (value_slot + feature).store(kv.encode((value + feature).load(lanes)))


def attend(
    kv: KvFormat,
    task: Task,
    *,
    queries: Floats,
    query_stride: Int,
    rotations: Floats,
    spans: Ints,
    span_table: Ints,
    row_table: Ints,
    page_tables: Ints,
    pool: Bytes,
    page_bytes: Int,
    head_bytes: Int,
    head_size: Int,
    heads_per_kv_head: Int,
    scratch: Floats,
    scratch_stride: Int,
    out: Floats,
    out_stride: Int,
) -> None:
    """An item is one query head of one span: neighbouring rows of one sequence."""
    lanes, most_rows = kv.isa.lanes, kv.isa.attention_rows
    # Each of a thread's scratch rows holds a rotated query and then its scores.
    own_scratch = scratch + task.thread * most_rows * scratch_stride
    for item in task.items():
        index, span = item // spans[0], span_table + item % spans[0] * SPAN_WORDS
        row, height = span[FIRST_ROW], span[HEIGHT]
        position = row_table[row * ROW_WORDS + POSITION]
        for r in loop(height):
            query = queries + (row + r) * query_stride + index * head_size
            for feature, count, x in _rotated(lanes, query, rotations, position + r, head_size):
                scaled = x * (1.0 / sqrt(head_size.to(F32)))
                (own_scratch + r * scratch_stride + feature).store_first(count, scaled)

        base = pool + index // heads_per_kv_head * head_bytes
        pages = page_tables + row_table[row * ROW_WORDS + PAGE_TABLE]
        corner = out + row * out_stride + index * head_size
        where = base, pages, page_bytes, head_size, position, own_scratch, scratch_stride
        for known_height in specialized(height, most_rows):
            out_of_line(partial(_attend_span, kv, known_height), *where, corner, out_stride)


def _attend_span(
    kv: KvFormat,
    height: int,
    base: Pointer,
    pages: Pointer,
    page_bytes: Value,
    size: Value,
    position: Value,
    scratch: Pointer,
    scratch_stride: Value,
    out: Pointer,
    out_stride: Value,
) -> None:
    head, lanes = _Head(kv, base, pages, page_bytes, size), kv.isa.lanes
    queries = [scratch + scratch_stride * row for row in range(height)]
    scores = [query + head.value_stride for query in queries]

    _score(head, queries, scores, position + (height - 1))
    sums = [_exponentiate(kv.isa, scores[row], position + row) for row in range(height)]

    whole_sweeps = size - size % (_VECTORS_PER_SWEEP * lanes)
    for start, stop, vectors in ((0, whole_sweeps, _VECTORS_PER_SWEEP), (whole_sweeps, size, 1)):
        for first in loop(stop, start=start, step=vectors * lanes):
            features = [first + vector * lanes for vector in range(vectors)]
            for row, totals in enumerate(_weigh_values(head, scores, position, features)):
                for feature, total in zip(features, totals, strict=True):
                    target = out + out_stride * row + feature
                    target.store_first(size - feature, total.value / sums[row])


def _score(head: _Head, queries: list[Pointer], scores: list[Pointer], last: Value) -> None:
    """`scores[p] = dot(query, key[p])`, even and odd features apart to hide the latency."""
    isa = head.kv.isa
    for position in loop(last + 1, step=isa.lanes):
        keys = head.key(position)
        upcoming = head.key(minimum(position + _PAGES_AHEAD * PAGE_TOKENS, last))
        halves = [[Variable(constant(0, F32, isa.lanes)) for _ in range(2)] for _ in queries]
        for pair in loop(head.size, step=2):
            (upcoming + pair * PAGE_TOKENS).view(I8).prefetch()
            for parity in range(2):
                key = head.kv.load(keys + (pair + parity) * PAGE_TOKENS)
                for query, half in zip(queries, halves, strict=True):
                    dot = half[parity]
                    dot.value = isa.multiply_add(key, query[pair + parity], dot.value)
        for row_scores, (even, odd) in zip(scores, halves, strict=True):
            (row_scores + position).store(even.value + odd.value)


def _exponentiate(isa: InstructionSet, scores: Pointer, last: Value) -> Value:
    """Replace the scores up to `last` with `exp(score - largest)`, and return their sum."""

    def visible(first: Value) -> Value:
        in_the_past = lane_numbers(isa.lanes) <= (last - first).to(I32)
        return select(in_the_past, (scores + first).load(isa.lanes), -math.inf)

    largest = Variable(constant(-math.inf, F32, isa.lanes))
    for first in loop(last + 1, step=isa.lanes):
        largest.value = maximum(largest.value, visible(first))
    peak, total = largest.value.max(), Variable(constant(0, F32, isa.lanes))
    for first in loop(last + 1, step=isa.lanes):
        weights = exp(isa, visible(first) - peak)
        (scores + first).store(weights)
        total.value += weights
    return total.value.sum()


def _weigh_values(
    head: _Head, weights: list[Pointer], first_position: Value, features: list[Value]
) -> list[list[Variable]]:
    """`sum(weights[p] * value[p])` for each row, over the vectors that start at `features`."""
    isa = head.kv.isa
    totals = [[Variable(constant(0, F32, isa.lanes)) for _ in features] for _ in weights]

    def add(position: Value, value: Pointer, first_row: int) -> None:
        for vector, feature in enumerate(features):
            loaded = head.kv.load(value + feature)
            for row in range(first_row, len(weights)):
                total = totals[row][vector]
                total.value = isa.multiply_add(loaded, weights[row][position], total.value)

    for page_start in loop(first_position + 1, step=PAGE_TOKENS):
        values = head.value(page_start)
        later = minimum(page_start + _PAGES_AHEAD * PAGE_TOKENS, first_position & -PAGE_TOKENS)
        upcoming = head.value(later)
        for slot in loop(minimum(first_position + 1 - page_start, PAGE_TOKENS)):
            for feature in features[::2]:
                (upcoming + slot * head.value_stride + feature).view(I8).prefetch()
            add(page_start + slot, values + slot * head.value_stride, 0)
    for row in range(1, len(weights)):  # positions that only the later rows can see
        add(first_position + row, head.value(first_position + row), row)
    return totals


def _rotated(
    lanes: int, x: Pointer, rotations: Pointer, position: Value, size: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """A rotated head, as (first feature, lanes in use, vector).

    `rotations` has a row for each position: its cosines, and then its sines.
    """
    half, angles = size >> 1, rotations + position * size
    for pair in loop(half, step=lanes):
        cos, sin = (angles + pair).load(lanes), (angles + half + pair).load(lanes)
        first, second = (x + pair).load(lanes), (x + half + pair).load(lanes)
        yield pair, half - pair, first * cos - second * sin
        yield half + pair, half - pair, second * cos + first * sin
