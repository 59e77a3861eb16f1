"""Sparse attention's indexer: pools the keys, scores the pools, and selects the best.

A page has the keys of its pools. If there are gates, its positions' keys and then their gates
follow, each laid out as hidden states are. A pool's key is made anew whenever its last position is
stored.

A row's selection is 32-bit integers: their count, and then the positions in ascending order.
"""

import math
from dataclasses import dataclass

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.head_tiles import (
    add_products,
    tile_heads,
    tile_height,
    transpose_queries,
)
from outrider.backends.cpu.kernels.kv_cache import (
    PAGE_TABLE,
    POSITION,
    ROW_WORDS,
    KvFormat,
    hidden_bytes,
    hidden_slot,
)
from outrider.jit.emitter import F32, I32, I64
from outrider.jit.flow import Variable, loop, out_of_line, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, FloatRows, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import CACHE_LINE, Pointer, Strided
from outrider.jit.values import Value, constant, lane_numbers, maximum, minimum, select
from outrider.models.specs import Indexer
from outrider.system.arrays import round_up
from outrider.weights.blocks import BLOCK

# Threads share a row's pools in this many parts. A smaller part than the least would not repay
# the transposing of the queries.
PARTS, _LEAST_PART = 32, 256


def pooled_bytes(kv: KvFormat, indexer: Indexer) -> int:
    return hidden_bytes(kv, indexer.head_size) // indexer.pool_size


def page_bytes(kv: KvFormat, indexer: Indexer) -> int:
    """Return the layer's share of a page."""
    by_position = 2 * hidden_bytes(kv, indexer.head_size) if indexer.gate_bias else 0
    return pooled_bytes(kv, indexer) + by_position


def scratch_floats(isa: InstructionSet, indexer: Indexer) -> int:
    """Return the size of a row's transposed queries and of a few pools' keys."""
    rows = round_up(indexer.heads, tile_heads(isa)) + tile_height(isa)
    return rows * round_up(indexer.head_size, BLOCK)


@dataclass(frozen=True)
class _PoolKeys:
    """Where one sequence keeps the keys of its pools."""

    kv: KvFormat
    pooled: Strided
    pages: Pointer
    pool_size: Value
    width: Value

    def __getitem__(self, pool: Value) -> Pointer:
        position = pool * self.pool_size
        page = self.pooled[self.pages[position // PAGE_TOKENS]].view(self.kv.element)
        return page + position % PAGE_TOKENS // self.pool_size * self.width


def store_pool_keys(
    kv: KvFormat,
    task: Task,
    *,
    x: FloatRows,
    row_table: Ints,
    page_tables: Ints,
    pooled: ByteRows,
    pool_size: Int,
    width: Int,
) -> None:
    """Store one row as the key of the pool that it completes, if it does, for each item."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        with when(((words[POSITION] + 1) % pool_size).equals(0)):
            keys = _PoolKeys(kv, pooled, page_tables + words[PAGE_TABLE], pool_size, width)
            target = keys[words[POSITION] // pool_size]
            for feature in loop(width, step=kv.isa.lanes):
                (target + feature).store(kv.encode((x[row] + feature).load(kv.isa.lanes)))


def pool_keys(
    kv: KvFormat,
    task: Task,
    *,
    keys: ByteRows,
    gates: ByteRows,
    gate_bias: FloatRows,
    row_table: Ints,
    page_tables: Ints,
    pooled: ByteRows,
    pool_size: Int,
    width: Int,
) -> None:
    """Make the key of the pool that one row completes, if it does, for each item."""
    lanes = kv.isa.lanes
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages, first = page_tables + words[PAGE_TABLE], words[POSITION] + 1 - pool_size
        with when(((words[POSITION] + 1) % pool_size).equals(0)):
            own_keys, own_gates = (hidden_slot(kv, x, pages, width, first) for x in (keys, gates))
            target = _PoolKeys(kv, pooled, pages, pool_size, width)[first // pool_size]
            for feature in loop(width, step=lanes):
                peak = Variable(constant(-math.inf, F32, lanes))
                total, weight = (Variable(constant(0, F32, lanes)) for _ in range(2))
                for finding_peak in True, False:
                    for token in loop(pool_size):
                        at, bias = token * width + feature, gate_bias[token] + feature
                        gate = kv.load(own_gates + at) + bias.load(lanes)
                        if finding_peak:
                            peak.value = maximum(peak.value, gate)
                        else:
                            weight.value += (power := exp(kv.isa, gate - peak.value))
                            total.value += power * kv.load(own_keys + at)
                (target + feature).store(kv.encode(total.value / weight.value))


def score_pools(
    kv: KvFormat,
    task: Task,
    *,
    queries: FloatRows,
    head_weights: FloatRows,
    heads: Int,
    size: Int,
    chosen: Int,
    rows: Ints,
    row_table: Ints,
    page_tables: Ints,
    pooled: ByteRows,
    pool_size: Int,
    width: Int,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Score one part of one row's pools for each item, unless the row will select them all."""
    isa, floats = kv.isa, scratch[task.thread]
    transposed = floats + tile_height(isa) * width
    for item in task.items():
        part, row = item // rows[0], item % rows[0]
        words = row_table + row * ROW_WORDS
        pools = (words[POSITION] + 1) // pool_size
        share = maximum((pools + (PARTS - 1)) // PARTS, _LEAST_PART)
        start, stop = part * share, minimum((part + 1) * share, pools)
        with when((pools > chosen) & (start < stop)):
            for head in loop(heads, step=tile_heads(isa)):
                own = queries[row] + head * size
                transpose_queries(isa, own, heads - head, size, transposed + head * size)
            keys = _PoolKeys(kv, pooled, page_tables + words[PAGE_TABLE], pool_size, width)
            operands = keys, floats, transposed, head_weights[row], heads, size
            out_of_line(_score, *operands, start, stop, out[row].view(I32))


def _score(
    keys: _PoolKeys,
    floats: Pointer,
    queries: Pointer,
    weights: Pointer,
    heads: Value,
    size: Value,
    start: Value,
    stop: Value,
    ranks: Pointer,
) -> None:
    kv, isa = keys.kv, keys.kv.isa
    width, height = tile_heads(isa), tile_height(isa)
    zeros = [constant(0, F32, width)] * height
    for first in loop(stop, start=start, step=height):
        for ahead in loop(minimum(first + 2 * height, stop), start=first + height):
            upcoming = keys[ahead]
            for feature in loop(size, step=CACHE_LINE // kv.element_bytes):
                (upcoming + feature).prefetch()
        pools = [minimum(first + i, stop - 1) for i in range(height)]
        own, scores = (
            [floats + keys.width * i for i in range(height)],
            [Variable(0.0) for _ in pools],
        )
        for pool, key in zip(pools, own, strict=True):
            stored = keys[pool]
            for feature in loop(size, step=isa.lanes):
                (key + feature).store(kv.load(stored + feature))
        for head in loop(heads, step=width):
            dots = add_products(isa, zeros, own, 1, queries + head * size, size)
            for score, dot in zip(scores, dots, strict=True):
                score.value += (maximum(dot, 0.0) * (weights + head).load(width)).sum()
        for pool, score in zip(pools, scores, strict=True):
            ranks[pool] = _rank(score.value)


def _rank(score: Value) -> Value:
    """Return an integer that sorts as the score does. Both zeros give 0, and NaN has a place."""
    bits = score.view(I32)
    return select(bits < 0, -(bits & 0x7FFFFFFF), bits)


def select_pools(
    isa: InstructionSet,
    task: Task,
    *,
    scores: FloatRows,
    chosen: Int,
    pool_size: Int,
    row_table: Ints,
    out: FloatRows,
) -> None:
    """List the positions that one row selects for each item."""
    for row in task.items():
        stop = row_table[row * ROW_WORDS + POSITION] + 1
        pools, ranks, selection = stop // pool_size, scores[row].view(I32), out[row].view(I32)
        count, unscored = Variable(0), Variable(0)
        with when(pools > chosen):
            cutoff = _kth_largest(isa, ranks, pools, chosen)
            ties_left = Variable(chosen - _count_above(isa, ranks, pools, cutoff))
            for pool in loop(pools):
                tied = ranks[pool].equals(cutoff) & (ties_left.value > 0)
                with when((ranks[pool] > cutoff) | tied):
                    ties_left.value -= select(tied, 1, 0)
                    _append(selection, count, pool * pool_size, (pool + 1) * pool_size)
            unscored.value = pools * pool_size
        _append(selection, count, unscored.value, stop)
        selection[0] = count.value.to(I32)


def _append(selection: Pointer, count: Variable, start: Value, stop: Value) -> None:
    for position in loop(stop, start=start):
        count.value += 1
        selection[count.value] = position.to(I32)


def _kth_largest(isa: InstructionSet, ranks: Pointer, count: Value, k: Value) -> Value:
    """Bisect, in 32 passes whatever the scores are. They take a few hundredths of the scoring."""
    found, step = Variable(-(1 << 31)), Variable(1 << 31)
    for _ in loop(32):
        enough = _count_above(isa, ranks, count, (found.value + step.value - 1).to(I32)) >= k
        found.value += select(enough, step.value, 0)
        step.value >>= 1
    return found.value.to(I32)


def _count_above(isa: InstructionSet, ranks: Pointer, count: Value, floor: Value) -> Value:
    total = Variable(constant(0, I32, isa.lanes))
    for first in loop(count, step=isa.lanes):
        inside = lane_numbers(isa.lanes) < (count - first).to(I32)
        total.value -= (inside & ((ranks + first).load(isa.lanes) > floor)).to(I32)  # True is -1.
    return total.value.sum().to(I64)
