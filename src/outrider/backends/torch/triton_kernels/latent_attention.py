"""MLA. Chunks of a row's positions are dealt in turn to fixed splits, as in `attention`.

A tile has the same shape for any number of heads, so a rank's share of them keeps its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.kernels import AttentionMetadata, Selection
from outrider.backends.torch.triton_kernels.attention import (
    NOTHING,
    PAGE,
    SPLITS,
    faded,
    joined,
    merge_splits,
    nothing_seen,
)
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import LatentAttention

HEADS = tl.constexpr(16)
_SMALLEST_DOT, _LONGEST_CHUNK, _CHUNK_BYTES = 16, 64, 32 << 10
# From this many rows on there are programs enough, and each takes all the splits in turn.
_MANY_ROWS = 64


def attend_latent(
    queries: Tensor | None,
    key_queries: Tensor | None,
    entries: Tensor,
    metadata: AttentionMetadata,
    selection: Selection | None,
    layer: LatentAttention,
) -> Tensor:
    rows, size = len(metadata.stops), layer.latent_size
    features = max(triton.next_power_of_2(size), _SMALLEST_DOT)
    key_features = max(triton.next_power_of_2(layer.key_size), _SMALLEST_DOT)
    widest = max(features, 2 * key_features)
    length = min(_LONGEST_CHUNK, _CHUNK_BYTES // (widest * entries.itemsize))
    y = entries.new_empty(rows, layer.heads * size)
    slots, counts = selection or (None, metadata.stops)
    sums = peaks = masses = None
    if rows < _MANY_ROWS:
        sums = y.new_empty(rows, layer.heads, SPLITS.value, size, dtype=torch.float32)
        peaks, masses = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    launch(
        _attend_latent,
        (rows, triton.cdiv(layer.heads, HEADS.value), 1 if sums is None else SPLITS.value),
        *(queries, 0 if queries is None else queries.stride(0)),
        *(key_queries, 0 if key_queries is None else key_queries.stride(0)),
        *(entries, slots, counts, metadata.firsts, metadata.displacements),
        *(metadata.page_lists, metadata.pages, layer.scale, sums, peaks, masses, y),
        most_selected=0 if slots is None else slots.shape[1],
        all_heads=layer.heads,
        size=size,
        padded_size=features,
        key_size=layer.key_size,
        padded_key_size=key_features,
        length=max(length, _SMALLEST_DOT),
        num_stages=2,
        num_warps=8,
        fuses=False,
    )
    if sums is not None:
        parts = sums, peaks, masses, None
        launch(
            merge_splits, (rows, layer.heads), *parts, y, size, features, num_warps=1, fuses=False
        )
    return y


@triton.jit
def _attend_latent(
    queries: tl.tensor,
    query_stride: tl.tensor,
    key_queries: tl.tensor,
    key_query_stride: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    firsts: tl.tensor,
    displacements: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    y: tl.tensor,
    most_selected: tl.constexpr,
    all_heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    key_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """Attend for a tile of one row's heads: over one split of its positions, or all."""
    await_inputs()
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    features, count = tl.arange(0, padded_size)[None, :], tl.load(counts + row)
    real, places = (heads < all_heads) & (features < size), row * all_heads + heads
    key_features = tl.arange(0, padded_key_size)[None, :]
    if queries is not None:
        query = tl.load(queries + row * query_stride + heads * size + features, real, 0.0)
        query = query.to(y.dtype.element_ty)
    if key_queries is not None:
        given = key_queries + row * key_query_stride + heads * key_size + key_features
        key_query = tl.load(given, (heads < all_heads) & (key_features < key_size), 0.0)
        key_query = key_query.to(y.dtype.element_ty)
    own_pages, displacement = pages + tl.load(page_lists + row), tl.load(displacements + row)
    hidden_slot = tl.where(tl.load(firsts + row) > 0, tl.load(own_pages) * PAGE, -1)

    all_peak, all_mass, all_total = nothing_seen(HEADS, padded_size)
    for turn in range(SPLITS if sums is None else 1):
        split = turn + tl.program_id(2)
        peak, mass, total = nothing_seen(HEADS, padded_size)
        for start in range(split * length, count, SPLITS * length):
            numbers = start + tl.arange(0, length)
            held = numbers < count
            if slots is None:
                stored_at = tl.where(numbers == count - 1, numbers + displacement, numbers)
                slot = tl.load(own_pages + stored_at // PAGE, held, 0) * PAGE + stored_at % PAGE
            else:
                slot = tl.load(slots + row * most_selected + numbers, held, 0)
            held &= slot != hidden_slot
            at = entries + slot.to(tl.int64)[:, None] * (size + key_size)
            seen = tl.load(at + features, held[:, None] & (features < size), 0.0)

            scores = tl.zeros((HEADS, length), tl.float32)
            if queries is not None:
                scores = tl.dot(query, tl.trans(seen), scores, input_precision="ieee")
            if key_queries is not None:
                inside = held[:, None] & (key_features < key_size)
                keys = tl.load(at + size + key_features, inside, 0.0)
                scores = tl.dot(key_query, tl.trans(keys), scores, input_precision="ieee")
            scores = tl.where(held, scores * scale, NOTHING)
            new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
            weights, fading = faded(scores, new_peak), faded(peak, new_peak)
            peak, mass = new_peak, mass * fading + tl.sum(weights, axis=1, keep_dims=True)
            total = tl.dot(weights.to(seen.dtype), seen, total * fading, input_precision="ieee")
        if sums is None:
            all_peak, all_mass, all_total = joined(all_peak, all_mass, all_total, peak, mass, total)
        else:
            own = places * SPLITS + split
            tl.store(sums + own * size + features, total, real & (mass != 0))
            tl.store(peaks + own, peak, heads < all_heads)
            tl.store(masses + own, mass, heads < all_heads)
    if sums is None:
        tl.store(y + places * size + features, all_total / all_mass, real)
