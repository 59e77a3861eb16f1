"""Multi-head latent attention (MLA) over the positions that a row has selected.

Latents lie in their pages as hidden states do. A row's selection is cut into chunks, which are
dealt in turn to splits, and `merge_splits` joins their online softmaxes as it does for `attend`.
Rows share no work, so a row's sums depend on its own selection alone.
"""

from dataclasses import dataclass

from outrider.backends.cpu.kernels.attention import CHUNK, NO_PEAK, PEAK, SOFTMAX_HEADER, WEIGHT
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
    hidden_slot,
)
from outrider.jit.emitter import F32, I32, I64
from outrider.jit.flow import Variable, loop, out_of_line, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, Float, FloatRows, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, maximum, minimum

# Keeps a chunk's latents out of each other's cache sets.
_LATENT_PADDING = 16
_LATENTS_AHEAD = 4


def scratch_floats(isa: InstructionSet, width: int) -> int:
    """Return the size of a thread's `_LatentWorkspace`."""
    return (2 * width + CHUNK + 2) * tile_heads(isa) + CHUNK * (width + _LATENT_PADDING)


@dataclass(frozen=True)
class _LatentWorkspace:
    """A tile's queries and online softmax, with a lane for each head, and a chunk of latents."""

    isa: InstructionSet
    queries: Pointer
    width: Value

    def sums(self, feature: Value | int) -> Pointer:
        return self.queries + (self.width + feature) * tile_heads(self.isa)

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
        return self.width + _LATENT_PADDING

    def latent(self, index: Value | int) -> Pointer:
        return self.scores(CHUNK + 2) + self.latent_stride * index


def attend_latent(
    kv: KvFormat,
    task: Task,
    *,
    queries: FloatRows,
    selections: FloatRows,
    scale: Float,
    heads: Int,
    size: Int,
    width: Int,
    splits: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Attend with one tile of one row's heads, over one split, for each item."""
    isa, tile = kv.isa, tile_heads(kv.isa)
    tiles, space = (heads + (tile - 1)) // tile, _LatentWorkspace(isa, scratch[task.thread], width)
    for item in task.items():
        row, split, head = item // (tiles * splits), item // tiles % splits, item % tiles * tile
        words, selection = row_table + row * ROW_WORDS, selections[row].view(I32)
        pages, count = page_tables + words[PAGE_TABLE], selection[0].to(I64)
        # `merge_splits` goes by the position, so it may read splits that have no chunk.
        with when(split * CHUNK <= words[POSITION]):
            transpose_queries(isa, queries[row] + head * size, heads - head, size, space.queries)
            _begin(space)
            for start in loop(count, start=split * CHUNK, step=splits * CHUNK):
                length = minimum(count - start, CHUNK)
                for index in loop(length):
                    ahead = minimum(start + index + _LATENTS_AHEAD, count - 1)
                    latent, upcoming = (
                        hidden_slot(kv, pool, pages, width, selection[1 + at].to(I64))
                        for at in (start + index, ahead)
                    )
                    for feature in loop(width, step=CACHE_LINE // kv.element_bytes):
                        (upcoming + feature).prefetch()
                    for feature in loop(width, step=isa.lanes):
                        (space.latent(index) + feature).store(kv.load(latent + feature))
                out_of_line(_score, space, length, size, scale)
                out_of_line(_weigh, space, length)

            for lane in loop(minimum(heads - head, tile)):
                softmax = out[row] + ((head + lane) * splits + split) * (SOFTMAX_HEADER + width)
                softmax[PEAK], softmax[WEIGHT] = space.peaks[lane], space.weights[lane]
                for feature in loop(width):
                    softmax[SOFTMAX_HEADER + feature] = space.sums(feature)[lane]


def _begin(space: _LatentWorkspace) -> None:
    tile = tile_heads(space.isa)
    space.peaks.store(constant(NO_PEAK, F32, tile))
    space.weights.store(constant(0, F32, tile))
    for feature in loop(space.width):
        space.sums(feature).store(constant(0, F32, tile))


def _score(space: _LatentWorkspace, length: Value, size: Value, scale: Value) -> None:
    """Score a chunk. The last sweep may score stale latents too, which nothing reads."""
    isa, height = space.isa, tile_height(space.isa)
    zeros = [constant(0, F32, tile_heads(isa))] * height
    for first in loop(length, step=height):
        latents = [space.latent(first + i) for i in range(height)]
        for i, dot in enumerate(add_products(isa, zeros, latents, 1, space.queries, size)):
            space.scores(first + i).store(dot * scale)


def _weigh(space: _LatentWorkspace, length: Value) -> None:
    """Add a scored chunk to the online softmax."""
    isa, tile, height = space.isa, tile_heads(space.isa), tile_height(space.isa)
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
