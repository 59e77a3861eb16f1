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
from outrider.backends.torch.kernels import AttentionMetadata
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.ops import AttentionSpec

SPLITS, PAGE = tl.constexpr(8), tl.constexpr(PAGE_TOKENS)
NOTHING = tl.constexpr(float("-inf"))
_SMALLEST_DOT, _TENSOR_CORE_HEIGHT = 16, 64
# Of a chunk's keys. With its values, they must fit the shared memory of the smallest cards.
_LONGEST_CHUNK, _CHUNK_BYTES = 64, 16 << 10


def attend(
    queries: Tensor,
    stored: Tensor,
    metadata: AttentionMetadata,
    layer: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, size, group = len(queries), layer.head_size, layer.heads // layer.kv_heads
    features = max(triton.next_power_of_2(size), _SMALLEST_DOT)
    feature_bytes = features * stored.element_size()
    tall = stored.dtype != torch.float32 and features <= 256
    sums = stored.new_empty(rows, layer.heads, SPLITS.value, size, dtype=torch.float32)
    peaks, masses = (sums.new_empty(sums.shape[:3]) for _ in range(2))
    launch(
        _split,
        (rows, layer.kv_heads, SPLITS.value),
        *(queries, queries.stride(0), stored, *metadata, layer.scale, sums, peaks, masses),
        kv_heads=layer.kv_heads,
        group=group,
        size=size,
        height=max(triton.next_power_of_2(group), _TENSOR_CORE_HEIGHT if tall else _SMALLEST_DOT),
        padded_size=features,
        length=max(_SMALLEST_DOT, min(_LONGEST_CHUNK, _CHUNK_BYTES // feature_bytes)),
        # Looking up the pages takes stages of its own, before any keys can be asked for.
        stages=5 if tall and cuda_capability_geq(9) and not cuda_capability_geq(12) else 3,
        num_warps=4 if tall else 8,
    )
    y = stored.new_empty(rows, layer.heads * size)
    launch(_merge, (rows, layer.heads), sums, peaks, masses, sinks, y, size, features, num_warps=1)
    return y


@triton.jit
def _split(
    queries: tl.tensor,
    query_stride: tl.tensor,
    stored: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    rows_before: tl.tensor,
    rows_left: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    padded_size: tl.constexpr,
    length: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Attend over one split of one KV head, with the queries of as many rows as fill a tile."""
    await_inputs()
    top, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tl.load(rows_before + top) % (height // group) != 0:
        return  # an earlier row's program does this one's work
    lanes, features = tl.arange(0, height), tl.arange(0, padded_size)[None, :]
    rows, heads = top + lanes // group, kv_head * group + lanes % group
    left = tl.minimum(tl.load(rows_left + top), tl.num_programs(0) - top)
    live = lanes // group < tl.minimum(left, height // group)
    real = live[:, None] & (features < size)
    query = tl.load(queries + (rows * query_stride + heads * size)[:, None] + features, real, 0.0)
    query = query.to(stored.dtype.element_ty)
    own_firsts, own_stops = tl.load(firsts + rows, live, 0), tl.load(stops + rows, live, 0)
    first, stop = tl.load(firsts + top), tl.max(own_stops)
    own_pages = pages + tl.load(page_lists + top)

    peak = tl.full((height,), NOTHING, tl.float32)
    mass = tl.zeros((height,), tl.float32)
    total = tl.zeros((height, padded_size), tl.float32)
    first_chunk = first // length + (split + SPLITS - first // length % SPLITS) % SPLITS
    for start in tl.range(first_chunk * length, stop, SPLITS * length, num_stages=stages):
        positions = start + tl.arange(0, length)
        held = (positions >= first) & (positions < stop)
        page = tl.load(own_pages + positions // PAGE, held, 0).to(tl.int64)
        slots = page * PAGE + positions % PAGE
        at = stored + (slots[:, None] * 2 * kv_heads + kv_head) * size + features
        keys = tl.load(at, held[:, None] & (features < size), 0.0)
        values = tl.load(at + kv_heads * size, held[:, None] & (features < size), 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        seen = (positions >= own_firsts[:, None]) & (positions < own_stops[:, None])
        scores = tl.where(seen, scores, NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        level = tl.where(new_peak == NOTHING, 0.0, new_peak)
        weights, fading = tl.exp(scores - level[:, None]), tl.exp(peak - level)
        mass = mass * fading + tl.sum(weights, axis=1)
        total = tl.dot(
            weights.to(values.dtype), values, total * fading[:, None], input_precision="ieee"
        )
        peak = new_peak

    places = (rows * kv_heads * group + heads) * SPLITS + split
    tl.store(sums + places[:, None] * size + features, total, real & (mass != 0)[:, None])
    tl.store(peaks + places, peak, live)
    tl.store(masses + places, mass, live)


@triton.jit
def _merge(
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
    features = tl.arange(0, padded_size)
    places = head * SPLITS + tl.arange(0, SPLITS)
    peak, mass = tl.load(peaks + places), tl.load(masses + places)
    level, sunk = tl.max(peak, axis=0), 0.0
    if sinks is not None:
        sink = tl.load(sinks + tl.program_id(1))
        level = tl.maximum(level, sink)
        sunk = tl.exp(sink - level)
    fading = tl.exp(peak - level)
    written = (mass != 0)[:, None] & (features < size)
    parts = tl.load(sums + places[:, None] * size + features, written, 0.0)
    total = tl.sum(parts * fading[:, None], axis=0) / (tl.sum(mass * fading, axis=0) + sunk)
    tl.store(y + head * size + features, total, features < size)
