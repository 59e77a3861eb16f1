"""Multi-head latent attention (MLA) over the positions that a row has selected, or over all.

A page has its latents and then its keys, each laid out as hidden states are. A row's selection is
cut into chunks, which are dealt in turn to splits, and `merge_splits` joins their online softmaxes
as it does for `attend`. Rows share no work, so a row's sums depend on its selection alone.
"""

import math
from dataclasses import dataclass
from functools import partial

from outrider.backends.cpu.kernels.attention import CHUNK, NO_PEAK, PEAK, SOFTMAX_HEADER, WEIGHT
from outrider.backends.cpu.kernels.head_tiles import (
    VECTORS,
    add_products,
    tile_heads,
    tile_height,
    transpose_queries,
)
from outrider.backends.cpu.kernels.kv_cache import (
    PAGE_TABLE,
    POSITION,
    ROW_WORDS,
    STORED_AT,
    KvFormat,
    hidden_slot,
)
from outrider.jit.emitter import F32, I32, I64
from outrider.jit.flow import Variable, loop, out_of_line, specialized, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, Float, FloatRows, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import CACHE_LINE, Pointer, Strided
from outrider.jit.values import Value, constant, maximum, minimum, select

# Keeps a chunk's latents out of each other's cache sets.
_LATENT_PADDING = 16
_LATENTS_AHEAD = 4


def scratch_floats(isa: InstructionSet, width: int, key_width: int) -> int:
    """Return the size of a thread's `_LatentWorkspace`."""
    by_head = (2 * width + key_width + CHUNK + 2) * tile_heads(isa)
    return by_head + CHUNK * (width + key_width + _LATENT_PADDING)


@dataclass(frozen=True)
class _LatentWorkspace:
    """A tile's queries and online softmax, with a lane for each head, and a chunk of latents.

    Each latent is followed by its key.
    """

    isa: InstructionSet
    queries: Pointer
    width: Value
    key_width: Value

    @property
    def key_queries(self) -> Pointer:
        return self.queries + self.width * tile_heads(self.isa)

    def sums(self, feature: Value | int) -> Pointer:
        return self.key_queries + (self.key_width + feature) * tile_heads(self.isa)

    def scores(self, index: Value | int) -> Pointer:
        return self.sums(self.width + index)

    @property
    def peaks(self) -> Pointer:
        return self.scores(CHUNK)

    @property
    def weights(self) -> Pointer:
        return self.scores(CHUNK + 1)

    @property
    def latent_stride(self) -> Value:
        return self.width + self.key_width + _LATENT_PADDING

    def latent(self, index: Value | int) -> Pointer:
        return self.scores(CHUNK + 2) + self.latent_stride * index


@dataclass(frozen=True)
class _Seen:
    """The positions that a row attends to."""

    words: Pointer
    selection: Pointer
    is_sparse: Value

    def stored_at(self, number: Value) -> Value:
        """A leaf finds its own latent past the chain, and adds it where plain decoding would."""
        position = Variable(number)
        with when(self.is_sparse):
            position.value = self.selection[1 + number].to(I64)
        is_own = position.value.equals(self.words[POSITION])
        return select(is_own, self.words[STORED_AT], position.value)


def attend_latent(
    kv: KvFormat,
    task: Task,
    *,
    queries: FloatRows,
    key_queries: FloatRows,
    selections: FloatRows,
    scale: Float,
    first_seen: Int,
    heads: Int,
    size: Int,
    width: Int,
    key_size: Int,
    key_width: Int,
    splits: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
    key_pool: ByteRows,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Attend with one tile of one row's heads, over one split, for each item.

    Either kind of queries may be null, and so may the selections.
    """
    isa, tile = kv.isa, tile_heads(kv.isa)
    tiles = (heads + (tile - 1)) // tile
    space = _LatentWorkspace(isa, scratch[task.thread], width, key_width)
    scored_size, is_sparse = select(queries.base.address > 0, size, 0), selections.base.address > 0
    for item in task.items():
        row, split, head = item // (tiles * splits), item // tiles % splits, item % tiles * tile
        words, selection = row_table + row * ROW_WORDS, selections[row].view(I32)
        pages, count = page_tables + words[PAGE_TABLE], Variable(words[POSITION] + 1)
        with when(is_sparse):
            count.value = selection[0].to(I64)
        seen = _Seen(words, selection, is_sparse)
        # `merge_splits` goes by the position, so it may read splits that have no chunk.
        with when(split * CHUNK <= words[POSITION]):
            for x, features, target in (
                (queries, scored_size, space.queries),
                (key_queries, key_size, space.key_queries),
            ):
                transpose_queries(isa, x[row] + head * features, heads - head, features, target)
            _begin(space)
            for start in loop(count.value, start=split * CHUNK, step=splits * CHUNK):
                length = minimum(count.value - start, CHUNK)
                for index in loop(length):
                    own = seen.stored_at(start + index)
                    ahead = seen.stored_at(minimum(start + index + _LATENTS_AHEAD, count.value - 1))
                    _fetch(kv, pool, pages, width, own, ahead, space.latent(index))
                    _fetch(kv, key_pool, pages, key_width, own, ahead, space.latent(index) + width)
                is_hidden = seen.stored_at(start) < minimum(first_seen, words[POSITION])
                used = (minimum(heads - head, tile) + (isa.lanes - 1)) // isa.lanes
                for vectors in specialized(used, VECTORS):
                    sizes = length, scored_size, key_size
                    out_of_line(partial(_score, vectors), space, *sizes, scale)
                    with when(is_hidden):
                        space.scores(0).store(constant(-math.inf, F32, tile))
                    out_of_line(partial(_weigh, vectors), space, length)

            for lane in loop(minimum(heads - head, tile)):
                softmax = out[row] + ((head + lane) * splits + split) * (SOFTMAX_HEADER + width)
                softmax[PEAK], softmax[WEIGHT] = space.peaks[lane], space.weights[lane]
                for feature in loop(width):
                    softmax[SOFTMAX_HEADER + feature] = space.sums(feature)[lane]


def _fetch(
    kv: KvFormat,
    pool: Strided,
    pages: Pointer,
    width: Value,
    position: Value,
    ahead: Value,
    out: Pointer,
) -> None:
    """Convert a position's entry to floats, and prefetch that of the position `ahead`."""
    entry, upcoming = (hidden_slot(kv, pool, pages, width, at) for at in (position, ahead))
    for feature in loop(width, step=CACHE_LINE // kv.element_bytes):
        (upcoming + feature).prefetch()
    for feature in loop(width, step=kv.isa.lanes):
        (out + feature).store(kv.load(entry + feature))


def _begin(space: _LatentWorkspace) -> None:
    tile = tile_heads(space.isa)
    space.peaks.store(constant(NO_PEAK, F32, tile))
    space.weights.store(constant(0, F32, tile))
    for feature in loop(space.width):
        space.sums(feature).store(constant(0, F32, tile))


def _score(
    vectors: int, space: _LatentWorkspace, length: Value, size: Value, key_size: Value, scale: Value
) -> None:
    """Score a chunk. The last sweep may score stale latents too, which nothing reads."""
    isa, height = space.isa, tile_height(space.isa, vectors)
    zeros = [constant(0, F32, vectors * isa.lanes)] * height
    for first in loop(length, step=height):
        latents = [space.latent(first + i) for i in range(height)]
        dots = add_products(isa, zeros, latents, 1, space.queries, size)
        keys = [latent + space.width for latent in latents]
        for i, dot in enumerate(add_products(isa, dots, keys, 1, space.key_queries, key_size)):
            space.scores(first + i).store(dot * scale)


def _weigh(vectors: int, space: _LatentWorkspace, length: Value) -> None:
    """Add a scored chunk to the online softmax."""
    isa, tile, height = space.isa, vectors * space.isa.lanes, tile_height(space.isa, vectors)
    peak = Variable(old_peak := space.peaks.load(tile))
    for index in loop(length):
        peak.value = maximum(peak.value, space.scores(index).load(tile))
    rescale = exp(isa, old_peak - peak.value)
    total = Variable(space.weights.load(tile) * rescale)
    for index in loop(length):
        weights = exp(isa, space.scores(index).load(tile) - peak.value)
        space.scores(index).store(weights)
        total.value += weights
    space.peaks.store(peak.value)
    space.weights.store(total.value)

    for first in loop(space.width, step=height):
        sums = [space.sums(first + i).load(tile) * rescale for i in range(height)]
        features = [space.latent(0) + first + i for i in range(height)]
        sums = add_products(isa, sums, features, space.latent_stride, space.scores(0), length)
        for i, each in enumerate(sums):
            space.sums(first + i).store(each)
