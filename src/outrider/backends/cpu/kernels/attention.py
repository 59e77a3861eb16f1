"""Paged attention, which reads a KV head once for all the rows and query heads that share it.

As in flash decoding, the context is cut into chunks, here at fixed positions, which are dealt in
turn to a fixed number of splits. Each split keeps an online softmax over its chunks, and
`merge_splits` joins them. So a query's sums depend on its own position alone, in any batch.

No slot past a query's *horizon*, the last position that it sees, reaches its result. Slots before
its window get a weight of zero, and those before the window of a whole sweep are skipped, so the
pages that a window has left may hold anything.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.kv_cache import (
    BEFORE_ANCHOR,
    KEY_BLOCK,
    POSITION,
    ROPE_OFFSET,
    ROW_WORDS,
    STORED_AT,
    CosSin,
    KvFormat,
    KvHead,
    apply_rope,
    with_leaf_in_place,
)
from outrider.backends.cpu.kernels.small_ops import tanh
from outrider.jit.emitter import F32, I8, I32
from outrider.jit.flow import Variable, loop, out_of_line, specialized, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, Float, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import (
    Value,
    as_value,
    constant,
    lane_bits,
    lane_numbers,
    maximum,
    minimum,
    select,
)

CHUNK = 64
# A span is neighbouring rows of one sequence, which attend together. A leaf attends alone.
SPAN_ROWS = 16
SPAN_WORDS, FIRST_ROW, HEIGHT = 2, 0, 1
# An online softmax is a header of this many floats, with its peak score and its total weight,
# and then its weighted sum of values.
SOFTMAX_HEADER, PEAK, WEIGHT = 16, 0, 1
# Finite, so that a split which the window hides adds zero and not NaN.
NO_PEAK = -3e38
# A softmax's peak is raised only when a score passes it by this much, which floats can well hold.
# After the first chunk that is rare, so most chunks need no maximum and no rescaling.
_PEAK_SLACK = 16.0


@dataclass(frozen=True)
class _KvChunk:
    """A chunk of one KV head, from position `start`. No position past `last` has a page."""

    head: KvHead
    start: Value
    last: Value

    def key(self, offset: Value) -> Pointer:
        return self.head.key(self.page_start(offset))

    def key_scales(self, offset: Value, feature: Value) -> Pointer:
        return self.head.key_scale(self.page_start(offset), feature)

    def page_start(self, offset: Value) -> Value:
        return minimum(self.start + offset, self.last & -PAGE_TOKENS)

    def value(self, offset: Value) -> Pointer:
        return self.head.value(minimum(self.start + offset, self.last))


@dataclass(frozen=True)
class _Queries:
    """A span's queries. Each has `stride` floats: its features, and then its online softmax."""

    entries: Pointer
    stride: Value
    padded_size: Value

    def features(self, query: Value | int) -> Pointer:
        return self.entries + self.stride * query

    def softmax(self, query: Value | int) -> Pointer:
        return self.features(query) + self.padded_size

    def starting_at(self, query: Value) -> "_Queries":
        return replace(self, entries=self.features(query))


@dataclass(frozen=True)
class _Mask:
    """The attention mask of a span, whose queries come `group` to a position, from `position`.

    Their window slides along with them as far as `last_edge`.
    """

    position: Value
    group: Value
    window: Value
    last_edge: Value
    first: Value
    common_horizon: Value

    def earliest(self, query: Value | int) -> Value:
        own = self.position + as_value(query) // self.group
        return maximum(minimum(own, self.last_edge) + 1 - self.window, minimum(self.first, own))

    def horizon(self, query: Value) -> Value:
        return maximum(self.position + query // self.group, self.common_horizon)

    def first_to_see(self, position: Value) -> Value:
        later_rows = select(position > self.common_horizon, position - self.position, 0)
        return later_rows * self.group


def scratch_floats(isa: InstructionSet, group: Any, softmax_floats: Any, head_bytes: int) -> Any:
    """Return a thread's scratch: a sweep's scores, an entry for each query, and a leaf's page."""
    return isa.sweep.queries * CHUNK + SPAN_ROWS * group * 2 * softmax_floats + head_bytes // 4


def attend(
    kv: KvFormat,
    task: Task,
    *,
    queries: FloatRows,
    scale: Float,
    softcap: Float,
    window: Int,
    edge_word: Int,
    first_seen: Int,
    horizon_word: Int,
    anchored: Int,
    rope_table: Floats,
    rotary_size: Int,
    spans: Ints,
    span_table: Ints,
    row_table: Ints,
    table_word: Int,
    page_tables: Ints,
    pool: ByteRows,
    head_bytes: Int,
    head_size: Int,
    kv_heads: Int,
    group: Int,
    splits: Int,
    scratch: FloatRows,
    out: FloatRows,
    softmax_floats: Int,
) -> None:
    """Attend with one span, over one split of one KV head, for each item.

    `group` query heads share a KV head. Of a row's words, `horizon_word` picks its horizon, and
    `edge_word` the position where its window stops sliding. If `anchored`, all rows look back
    from the segment's anchor. A `softcap` of 0 means none.
    """
    isa, scores = kv.isa, scratch[task.thread]
    padded_size = softmax_floats - SOFTMAX_HEADER
    own = _Queries(scores + isa.sweep.queries * CHUNK, padded_size + softmax_floats, padded_size)
    leaf_page = (scores + scratch_floats(isa, group, softmax_floats, 0)).view(I8)
    for item in task.items():
        # Spans change fastest, so that those of a prompt find their head's pages in the cache.
        index, split = item // spans[0] // splits, item // spans[0] % splits
        span = span_table + item % spans[0] * SPAN_WORDS
        row, count = span[FIRST_ROW], span[HEIGHT] * group
        words = row_table + row * ROW_WORDS
        position = words[select(anchored > 0, BEFORE_ANCHOR, POSITION)]
        abreast = select(anchored > 0, count, group)
        mask = _Mask(position, abreast, window, words[edge_word], first_seen, words[horizon_word])
        last = mask.horizon(count - 1)
        pages = page_tables + words[table_word]
        head = KvHead(kv, pool.base + index * head_bytes, pages, pool.stride, head_size)
        with when(split * CHUNK <= last):
            # Only the split with a leaf's own chunk reads its page.
            meets_itself = split.equals(words[POSITION] // CHUNK % splits)
            stored_at = select(meets_itself, words[STORED_AT], words[POSITION])
            head = with_leaf_in_place(head, words[POSITION], stored_at, leaf_page, head_bytes)
            for query in loop(count):
                r, query_head = query // group, index * group + query % group
                features = queries[row + r] + query_head * head_size
                rope_row = words[ROPE_OFFSET] + position + select(anchored > 0, 1, r)
                cos_sin = CosSin(rope_table + rope_row * rotary_size, rotary_size)
                _begin(isa, own.starting_at(query), features, cos_sin, head_size, scale)

            hidden_chunks = mask.earliest(0) // CHUNK
            earliest = (split + (hidden_chunks + (splits - 1 - split)) // splits * splits) * CHUNK
            # After its last chunk, a lone request goes on to the next split, or the next head.
            in_head = (split + 1 < splits) & (earliest + CHUNK <= last)
            next_start = select(in_head, earliest + CHUNK, hidden_chunks * CHUNK)
            for start in loop(last + 1, start=earliest, step=splits * CHUNK):
                more = start + splits * CHUNK <= last
                upcoming = _KvChunk(
                    replace(head, base=head.base + select(more | in_head, 0, head_bytes)),
                    select(more, start + splits * CHUNK, next_start),
                    last,
                )
                chunk = _KvChunk(head, start, last)
                _attend_chunk(chunk, upcoming, own, scores, softcap, mask, count)

            for query in loop(count):
                r, query_head = query // group, index * group + query % group
                target = out[row + r] + (query_head * splits + split) * softmax_floats
                for first in loop(softmax_floats, step=isa.lanes):
                    (target + first).store((own.softmax(query) + first).load(isa.lanes))


def merge_splits(
    isa: InstructionSet,
    task: Task,
    *,
    softmaxes: FloatRows,
    softmax_floats: Int,
    row_table: Ints,
    horizon_word: Int,
    heads: Int,
    head_size: Int,
    splits: Int,
    sinks: Floats,
    out: FloatRows,
) -> None:
    """Join the splits of one head of one row for each item. `sinks` may be null."""
    for item in task.items():
        row, head = item // heads, item % heads
        begun = minimum(row_table[row * ROW_WORDS + horizon_word] // CHUNK + 1, splits)
        whole = softmaxes[row] + head * splits * softmax_floats
        for split in loop(begun, start=1):
            other = whole + split * softmax_floats
            peak = maximum(whole[PEAK], other[PEAK])
            _raise_peak(isa, whole, peak, head_size)
            scale = exp(isa, other[PEAK] - peak)
            whole[WEIGHT] += scale * other[WEIGHT]
            for feature in loop(head_size, step=isa.lanes):
                total, addend = (each + SOFTMAX_HEADER + feature for each in (whole, other))
                total.store(total.load(isa.lanes) + scale * addend.load(isa.lanes))
        with when(sinks.address > 0):
            _raise_peak(isa, whole, sinks[head], head_size)
            whole[WEIGHT] += exp(isa, sinks[head] - whole[PEAK])
        for feature in loop(head_size, step=isa.lanes):
            mean = (whole + SOFTMAX_HEADER + feature).load(isa.lanes) / whole[WEIGHT]
            target = out[row] + head * head_size + feature
            target.store_first(head_size - feature, mean)


def _begin(
    isa: InstructionSet,
    query: _Queries,
    features: Pointer,
    cos_sin: CosSin,
    size: Value,
    scale: Value,
) -> None:
    for feature, count, x in apply_rope(isa.lanes, features, cos_sin, size):
        (query.features(0) + feature).store_first(count, x * scale)
    softmax = query.softmax(0)
    for first in loop(SOFTMAX_HEADER + size, step=isa.lanes):
        (softmax + first).store(constant(0, F32, isa.lanes))
    softmax[PEAK] = constant(NO_PEAK, F32)


def _attend_chunk(
    chunk: _KvChunk,
    upcoming: _KvChunk,
    queries: _Queries,
    scores: Pointer,
    softcap: Value,
    mask: _Mask,
    count: Value,
) -> None:
    """Add a chunk to the softmax of `count` queries."""
    isa = chunk.head.kv.isa

    def visible(query: Value) -> Value:
        return minimum(mask.horizon(query) + 1 - chunk.start, CHUNK)

    # The sweeps are of even height, since a short one spends its time converting half floats.
    earliest = mask.first_to_see(chunk.start)
    sweeps = (count - earliest + (isa.sweep.queries - 1)) // isa.sweep.queries
    for number in loop(sweeps):
        first, stop = (earliest + (count - earliest) * at // sweeps for at in (number, number + 1))
        sweep, height = queries.starting_at(first), stop - first
        for known in specialized(height, isa.sweep.queries):
            out_of_line(partial(_score, known), chunk, upcoming, sweep, scores, visible(stop - 1))
        with when(softcap > 0.0):
            for at in loop(height * CHUNK, step=isa.lanes):
                (scores + at).store(softcap * tanh(isa, (scores + at).load(isa.lanes) / softcap))
        behind, common = maximum(mask.earliest(first) - chunk.start, 0), visible(first)
        is_whole = (common >= CHUNK) & (mask.earliest(stop - 1) <= chunk.start)
        with when(~is_whole):
            for i in loop(height):
                hidden = mask.earliest(first + i) - chunk.start
                _hide(scores + i * CHUNK, hidden, visible(first + i))
        out_of_line(partial(_exponentiate, isa), scores, sweep, height)
        if chunk.head.kv.int8:
            for i in loop(height):
                _scale_weights(chunk, upcoming, scores + i * CHUNK, visible(first + i))
        for known in specialized(height, isa.sweep.queries):
            out_of_line(partial(_weigh, known), chunk, upcoming, sweep, scores, behind, common)
        with when(common < CHUNK):
            for i in loop(height, start=1):  # positions that only the later rows can see
                with when(visible(first + i) > common):
                    alone = sweep.starting_at(i), scores + i * CHUNK, common, visible(first + i)
                    out_of_line(partial(_weigh, 1), chunk, chunk, *alone)


def _score(
    height: int,
    chunk: _KvChunk,
    upcoming: _KvChunk,
    queries: _Queries,
    scores: Pointer,
    count: Value,
) -> None:
    """Set `scores[q, p] = dot(query[q], key[p])` for at least the first `count` positions."""
    kv = chunk.head.kv
    isa, offsets = kv.isa, _vector_offsets(kv.isa, height, least=PAGE_TOKENS)
    line, size = CACHE_LINE // kv.head_element_bytes, chunk.head.size
    pages = range(0, offsets.stop, PAGE_TOKENS)

    def dot_products(first: Value, begin: Value | int, end: Value) -> list[list[Variable]]:
        keys, later = ([each.key(first + page) for page in pages] for each in (chunk, upcoming))
        dots = [[Variable(constant(0, F32, isa.lanes)) for _ in offsets] for _ in range(height)]
        # Unrolled, a sweep that nearly fills 32 registers makes LLVM spill its sums.
        step = 1 if height * len(offsets) > 16 else 2
        for feature in loop(end, start=begin, step=step):
            for page, element in product(later, range(0, step * PAGE_TOKENS, line)):
                (page + feature * PAGE_TOKENS + element).prefetch()
            for own in (feature + more for more in range(step)):
                starts = [page + own * PAGE_TOKENS for page in keys]
                vectors = [starts[at // PAGE_TOKENS] + at % PAGE_TOKENS for at in offsets]
                xs = [queries.features(q) + own for q in range(height)]
                _add_outer_product(kv, xs, vectors, dots)
        return dots

    for first in loop(count, step=offsets.stop):
        if not kv.int8:
            for q, row in enumerate(dot_products(first, 0, size)):
                for offset, dot in zip(offsets, row, strict=True):
                    (scores + first + (q * CHUNK + offset)).store(dot.value)
        else:  # Each block's sum is scaled once, and added to the score.
            for block in loop(size, step=KEY_BLOCK):
                dots = dot_products(first, block, minimum(block + KEY_BLOCK, size))
                for page in pages:
                    upcoming.key_scales(first + page, block).prefetch()
                for (q, row), (i, at) in product(enumerate(dots), enumerate(offsets)):
                    scales = chunk.key_scales(first + (at & -PAGE_TOKENS), block) + at % PAGE_TOKENS
                    score = scores + first + (q * CHUNK + at)
                    so_far = select(block > 0, score.load(isa.lanes), 0.0)
                    score.store(isa.multiply_add(row[i].value, scales.load(isa.lanes), so_far))


def _hide(scores: Pointer, start: Value, stop: Value) -> None:
    """Give no weight to a chunk's positions outside of `start` to `stop`."""
    offsets = lane_numbers(CHUNK)
    is_seen = (offsets >= maximum(start, 0).to(I32)) & (offsets < stop.to(I32))
    scores.store(select(is_seen, scores.load(CHUNK), -math.inf))


def _exponentiate(isa: InstructionSet, scores: Pointer, queries: _Queries, height: Value) -> None:
    """Turn each query's scores into `exp(score - peak)`, and add these to its total weight."""
    for query in loop(height):
        softmax, own = queries.softmax(query), scores + query * CHUNK
        vectors = [own + first for first in range(0, CHUNK, isa.lanes)]
        largest = reduce(maximum, (vector.load(isa.lanes) for vector in vectors))
        with when(lane_bits(largest - softmax[PEAK] > _PEAK_SLACK) > 0):
            _raise_peak(isa, softmax, largest.max(), queries.padded_size)
        peak, weights = softmax[PEAK], []
        for vector in vectors:
            weights.append(exp(isa, vector.load(isa.lanes) - peak))
            vector.store(weights[-1])
        softmax[WEIGHT] += reduce(add, weights).sum()


def _scale_weights(chunk: _KvChunk, upcoming: _KvChunk, weights: Pointer, count: Value) -> None:
    """Multiply a query's weights by the values' scales, so that they apply to the bare codes."""
    lanes = chunk.head.kv.isa.lanes
    for first in loop(count, step=lanes):
        upcoming.head.value_scale(upcoming.page_start(first)).prefetch()
        scales = chunk.head.value_scale(chunk.start + first).load(lanes)
        (weights + first).store((weights + first).load(lanes) * scales)


def _raise_peak(isa: InstructionSet, softmax: Pointer, peak: Value, size: Value) -> None:
    with when(peak > softmax[PEAK]):
        scale = exp(isa, softmax[PEAK] - peak)
        softmax[PEAK] = peak
        softmax[WEIGHT] *= scale
        for feature in loop(size, step=isa.lanes):
            total = softmax + SOFTMAX_HEADER + feature
            total.store(total.load(isa.lanes) * scale)


def _weigh(
    height: int,
    chunk: _KvChunk,
    upcoming: _KvChunk,
    queries: _Queries,
    weights: Pointer,
    start: Value,
    stop: Value,
) -> None:
    """Add `weights[q, p] * value[p]` to each query's sum, for p from `start` to `stop`."""
    head, kv = chunk.head, chunk.head.kv
    isa, wide = kv.isa, _vector_offsets(kv.isa, height, least=kv.isa.lanes)
    whole = head.size - head.size % wide.stop
    for begin, end, offsets in (
        (0, whole, wide),
        (whole, head.size, range(0, isa.lanes, isa.lanes)),
    ):
        for feature in loop(end, start=begin, step=offsets.stop):
            sums = [queries.softmax(q) + SOFTMAX_HEADER + feature for q in range(height)]
            totals = [[Variable((row + at).load(isa.lanes)) for at in offsets] for row in sums]
            for page in loop(stop, start=start & -PAGE_TOKENS, step=PAGE_TOKENS):
                values, later = chunk.value(page) + feature, upcoming.value(page) + feature
                for slot in loop(minimum(stop - page, PAGE_TOKENS), start=maximum(start - page, 0)):
                    for element in range(0, offsets.stop, CACHE_LINE // kv.head_element_bytes):
                        (later + slot * head.value_stride + element).prefetch()
                    xs = [weights + page + slot + q * CHUNK for q in range(height)]
                    vectors = [values + slot * head.value_stride + at for at in offsets]
                    _add_outer_product(kv, xs, vectors, totals)
            for place, row in zip(sums, totals, strict=True):
                for offset, total in zip(offsets, row, strict=True):
                    (place + offset).store(total.value)


def _add_outer_product(
    kv: KvFormat, scalars: list[Pointer], vectors: list[Pointer], totals: list[list[Variable]]
) -> None:
    """Do `totals[i][j] += scalars[i] * vectors[j]`, with only the shorter list in registers."""
    cells = list(product(range(len(scalars)), range(len(vectors))))
    if len(scalars) < len(vectors):
        cells.sort(key=lambda cell: cell[1])
    for i, j in cells:  # LLVM merges the repeated loads
        total = totals[i][j]
        total.value = kv.isa.multiply_add(kv.load(vectors[j]), scalars[i][0], total.value)


def _vector_offsets(isa: InstructionSet, height: int, least: int) -> range:
    """Return the offsets of a sweep's vectors: as many as `height` queries have registers for."""
    vectors = 1 << ((isa.sweep.accumulators // height).bit_length() - 1)
    return range(0, max(min(vectors * isa.lanes, CHUNK), least), isa.lanes)
