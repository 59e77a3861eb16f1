"""Paged attention. Chunks lie at fixed positions, and are dealt in turn to fixed splits.

Neighbouring rows of a segment share a tile, and so one read of the keys and values. What a row may
not see gets a weight of exactly zero, and stored values are finite, so it adds exactly nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import KV_BLOCK, AttentionMetadata, KvCache
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.backends.torch.triton_kernels.rowwise import tanh
from outrider.models.specs import AttentionSpec

Softmax = tuple[tl.tensor, tl.tensor, tl.tensor]

SPLITS, PAGE, BLOCK = tl.constexpr(8), tl.constexpr(PAGE_TOKENS), tl.constexpr(KV_BLOCK)
NOTHING = tl.constexpr(float("-inf"))
_SMALLEST_DOT, _TENSOR_CORE_HEIGHT = 16, 64
# Of a chunk's keys. With its values, they must fit the shared memory of the smallest cards.
_LONGEST_CHUNK, _CHUNK_BYTES = 64, 16 << 10
# From this many rows on there are programs enough, and each takes all the splits in turn.
_MANY_ROWS = 256


def attend(
    queries: Tensor,
    cache: KvCache,
    metadata: AttentionMetadata,
    layer: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, size, group = len(queries), layer.head_size, layer.heads // layer.kv_heads
    features = max(triton.next_power_of_2(size), KV_BLOCK)
    feature_bytes = features * cache.dtype.itemsize
    tall = cache.dtype != torch.float32 and features <= 256
    y = queries.new_empty(rows, layer.heads * size, dtype=cache.dtype)
    sums = peaks = masses = None
    if rows < _MANY_ROWS:
        sums = y.new_empty(rows, layer.heads, SPLITS.value, size, dtype=torch.float32)
        peaks, masses = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    launch(
        _attend,
        (rows, layer.kv_heads, 1 if sums is None else SPLITS.value),
        *(queries, queries.stride(0), cache.entries, cache.scales, *metadata, layer.scale),
        *(sums, peaks, masses, sinks, y),
        softcap=layer.softcap,
        slot_size=cache.entries.stride(0),
        kv_heads=layer.kv_heads,
        group=group,
        size=size,
        height=max(triton.next_power_of_2(group), _TENSOR_CORE_HEIGHT if tall else _SMALLEST_DOT),
        padded_size=features,
        length=max(_SMALLEST_DOT, min(_LONGEST_CHUNK, _CHUNK_BYTES // feature_bytes)),
        # Looking up the pages takes stages of its own, before any keys can be asked for.
        stages=5 if tall and cuda_capability_geq(9) and not cuda_capability_geq(12) else 3,
        num_warps=4 if tall else 8,
        fuses=False,
    )
    if sums is not None:
        parts = sums, peaks, masses, sinks
        launch(
            merge_splits, (rows, layer.heads), *parts, y, size, features, num_warps=1, fuses=False
        )
    return y


@triton.jit
def _attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    rows_before: tl.tensor,
    rows_left: tl.tensor,
    displacements: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    softcap: tl.constexpr,
    slot_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    padded_size: tl.constexpr,
    length: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Attend over one KV head, for as many rows as fill a tile: one split of it, or all."""
    await_inputs()
    top, kv_head = tl.program_id(0), tl.program_id(1)
    before, left = tl.load(rows_before + top), tl.load(rows_left + top)
    first, own_pages = tl.load(firsts + top), pages + tl.load(page_lists + top)
    displacement = tl.load(displacements + top)
    if before % (height // group) != 0:
        return  # an earlier row's program does this one's work
    lanes, features = tl.arange(0, height), tl.arange(0, padded_size)[None, :]
    rows, heads = top + lanes // group, kv_head * group + lanes % group
    left = tl.minimum(left, tl.num_programs(0) - top)
    live = lanes // group < tl.minimum(left, height // group)
    real = live[:, None] & (features < size)
    query = tl.load(queries + (rows * query_stride + heads * size)[:, None] + features, real, 0.0)
    query = query.to(y.dtype.element_ty)
    own_firsts, own_stops = tl.load(firsts + rows, live, 0), tl.load(stops + rows, live, 0)
    stop, places = tl.max(own_stops), rows * kv_heads * group + heads

    all_peak, all_mass, all_total = nothing_seen(height, padded_size)
    for turn in range(SPLITS if sums is None else 1):
        split = turn + tl.program_id(2)
        peak, mass, total = nothing_seen(height, padded_size)
        first_chunk = first // length + (split + SPLITS - first // length % SPLITS) % SPLITS
        for start in tl.range(first_chunk * length, stop, SPLITS * length, num_stages=stages):
            positions = start + tl.arange(0, length)
            held = (positions >= first) & (positions < stop)
            stored_at = tl.where(positions == stop - 1, positions + displacement, positions)
            page = tl.load(own_pages + stored_at // PAGE, held, 0).to(tl.int64)
            slots = (page * PAGE + stored_at % PAGE) * slot_size
            at = entries + slots[:, None] + kv_head * size + features
            keys = tl.load(at, held[:, None] & (features < size), 0)
            values = tl.load(at + kv_heads * size, held[:, None] & (features < size), 0)
            if scales is not None:
                keys = _dequantized(keys, scales + slots // 4, kv_head, held, size)
                values = _dequantized(values, scales + slots // 4, kv_heads + kv_head, held, size)

            scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee") * scale
            if softcap is not None:
                scores = softcap * tanh(scores / softcap)
            seen = (positions >= own_firsts[:, None]) & (positions < own_stops[:, None])
            scores = tl.where(seen, scores, NOTHING)
            new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
            weights, fading = faded(scores, new_peak), faded(peak, new_peak)
            peak, mass = new_peak, mass * fading + tl.sum(weights, axis=1, keep_dims=True)
            weights, values = weights.to(query.dtype), values.to(query.dtype)
            total = tl.dot(weights, values, total * fading, input_precision="ieee")
        if sums is None:
            all_peak, all_mass, all_total = joined(all_peak, all_mass, all_total, peak, mass, total)
        else:
            own = places[:, None] * SPLITS + split
            tl.store(sums + own * size + features, total, real & (mass != 0))
            tl.store(peaks + own, peak, live[:, None])
            tl.store(masses + own, mass, live[:, None])
    if sums is None:
        result = _finished(all_peak, all_mass, all_total, sinks, heads[:, None])
        tl.store(y + places[:, None] * size + features, result, real)


@triton.jit
def merge_splits(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """Join the splits of one head of one row. One that saw nothing has no mass, and no sums."""
    await_inputs()
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    features = tl.arange(0, padded_size)[None, :]
    peak, mass, total = nothing_seen(1, padded_size)
    for split in tl.static_range(SPLITS):
        own = head * SPLITS + split
        own_peak, own_mass = tl.load(peaks + own), tl.load(masses + own)
        own_total = tl.load(sums + own * size + features, features < size)
        own_total = tl.where(own_mass != 0, own_total, 0.0)
        peak, mass, total = joined(peak, mass, total, own_peak, own_mass, own_total)
    result = _finished(peak, mass, total, sinks, tl.program_id(1))
    tl.store(y + head * size + features, result, features < size)


@triton.jit
def _dequantized(
    codes: tl.tensor, scales: tl.tensor, head: tl.tensor, held: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    blocks: tl.constexpr = (size + BLOCK - 1) // BLOCK
    block = tl.arange(0, codes.shape[1] // BLOCK)[None, :]
    scale = tl.load(scales[:, None] + head * blocks + block, held[:, None] & (block < blocks), 0.0)
    by_block = tl.reshape(codes, scale.shape[0], scale.shape[1], BLOCK)
    return tl.reshape(by_block * scale[:, :, None], codes.shape)


@triton.jit
def nothing_seen(height: tl.constexpr, size: tl.constexpr) -> "Softmax":
    """Return the state of an online softmax: the largest score, the weights' sum, the values'."""
    zeros = tl.zeros((height, 1), tl.float32)
    return zeros + NOTHING, zeros, tl.zeros((height, size), tl.float32)


@triton.jit
def faded(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp(scores - tl.where(peak == NOTHING, 0.0, peak))


@triton.jit
def joined(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    other_peak: tl.tensor,
    other_mass: tl.tensor,
    other_total: tl.tensor,
) -> "Softmax":
    new_peak = tl.maximum(peak, other_peak)
    own, other = faded(peak, new_peak), faded(other_peak, new_peak)
    return new_peak, mass * own + other_mass * other, total * own + other_total * other


@triton.jit
def _finished(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        peak, mass, total = joined(peak, mass, total, tl.load(sinks + heads), 1.0, 0.0)
    return total / mass
