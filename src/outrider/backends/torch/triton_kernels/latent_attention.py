"""Sparse MLA. Chunks of a row's selection are dealt in turn to fixed splits, as in `attention`.

A tile has the same shape for any number of heads, so a rank's share of them keeps its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.kernels import Selection
from outrider.backends.torch.triton_kernels.attention import (
    NOTHING,
    SPLITS,
    faded,
    joined,
    merge_splits,
    nothing_seen,
)
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.ops import LatentAttention

HEADS = tl.constexpr(16)
_SMALLEST_DOT, _LONGEST_CHUNK, _CHUNK_BYTES = 16, 64, 32 << 10
# From this many rows on there are programs enough, and each takes all the splits in turn.
_MANY_ROWS = 64


def attend_latent(
    queries: Tensor, latents: Tensor, selection: Selection, layer: LatentAttention
) -> Tensor:
    rows, size = len(queries), layer.latent_size
    features = max(triton.next_power_of_2(size), _SMALLEST_DOT)
    length = min(_LONGEST_CHUNK, _CHUNK_BYTES // (features * latents.itemsize))
    y = latents.new_empty(queries.shape)
    sums = peaks = masses = None
    if rows < _MANY_ROWS:
        sums = y.new_empty(rows, layer.heads, SPLITS.value, size, dtype=torch.float32)
        peaks, masses = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    launch(
        _attend_latent,
        (rows, triton.cdiv(layer.heads, HEADS.value), 1 if sums is None else SPLITS.value),
        *(queries, queries.stride(0), latents, *selection, layer.scale, sums, peaks, masses, y),
        most_selected=selection.slots.shape[1],
        all_heads=layer.heads,
        size=size,
        padded_size=features,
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
    latents: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    y: tl.tensor,
    most_selected: tl.constexpr,
    all_heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """Attend for a tile of one row's heads: over one split of its selection, or all."""
    await_inputs()
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    features, count = tl.arange(0, padded_size)[None, :], tl.load(counts + row)
    real, places = (heads < all_heads) & (features < size), row * all_heads + heads
    query = tl.load(queries + row * query_stride + heads * size + features, real, 0.0)
    query = query.to(y.dtype.element_ty)

    all_peak, all_mass, all_total = nothing_seen(HEADS, padded_size)
    for turn in range(SPLITS if sums is None else 1):
        split = turn + tl.program_id(2)
        peak, mass, total = nothing_seen(HEADS, padded_size)
        for start in range(split * length, count, SPLITS * length):
            numbers = start + tl.arange(0, length)
            held = numbers < count
            slot = tl.load(slots + row * most_selected + numbers, held, 0).to(tl.int64)
            at = latents + slot[:, None] * size + features
            seen = tl.load(at, held[:, None] & (features < size), 0.0)

            scores = tl.dot(query, tl.trans(seen), input_precision="ieee") * scale
            scores = tl.where(held, scores, NOTHING)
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
