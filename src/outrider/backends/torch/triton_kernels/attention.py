"""Attention over pages. Chunks lie at fixed positions, and are dealt in turn to fixed splits."""

import torch
import triton
import triton.language as tl

from outrider.backends.torch.kernels import Sight
from outrider.core.batch import PAGE_TOKENS
from outrider.core.ops import Attention

SPLITS, PAGE = tl.constexpr(8), tl.constexpr(PAGE_TOKENS)
_SMALLEST_DOT = 16
# Of a chunk's keys. With its values, they must fit the shared memory of the smallest cards.
_LONGEST_CHUNK, _CHUNK_BYTES = 64, 32 << 10


def attend(
    queries: torch.Tensor, stored: torch.Tensor, sight: Sight, layer: Attention
) -> torch.Tensor:
    rows, size, group = len(queries), layer.head_size, layer.heads // layer.kv_heads
    features = max(triton.next_power_of_2(size), _SMALLEST_DOT)
    sums = queries.new_empty(rows, layer.heads, SPLITS.value, size)
    peaks, masses = (queries.new_empty(rows, layer.heads, SPLITS.value) for _ in range(2))
    _split[rows, layer.kv_heads, SPLITS.value](
        *(queries, queries.stride(0), stored, *sight, layer.scale, sums, peaks, masses),
        kv_heads=layer.kv_heads,
        group=group,
        size=size,
        padded_group=max(triton.next_power_of_2(group), _SMALLEST_DOT),
        padded_size=features,
        length=min(_LONGEST_CHUNK, _CHUNK_BYTES // (features * stored.element_size())),
    )
    y = queries.new_empty(rows, layer.heads * size)
    _merge[(rows * layer.heads,)](sums, peaks, masses, y, size=size, padded_size=features)
    return y


@triton.jit
def _split(
    queries: tl.tensor,
    query_stride: tl.tensor,
    stored: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_group: tl.constexpr,
    padded_size: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """The query heads of one row that share a KV head, over one split's chunks of `length`."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, features = tl.arange(0, padded_group), tl.arange(0, padded_size)[None, :]
    heads = kv_head * group + members
    real = (members[:, None] < group) & (features < size)
    query = tl.load(queries + row * query_stride + heads[:, None] * size + features, real, 0.0)
    query = query.to(stored.dtype.element_ty)
    first, stop = tl.load(firsts + row), tl.load(stops + row)
    own_pages = pages + tl.load(page_lists + row)

    peak = tl.full((padded_group,), float("-inf"), tl.float32)
    mass = tl.zeros((padded_group,), tl.float32)
    total = tl.zeros((padded_group, padded_size), tl.float32)
    chunk = first // length + (split + SPLITS - first // length % SPLITS) % SPLITS
    while chunk * length < stop:
        positions = chunk * length + tl.arange(0, length)
        seen = (positions >= first) & (positions < stop)
        slots = (
            tl.load(own_pages + positions // PAGE, seen, 0).to(tl.int64) * PAGE + positions % PAGE
        )
        at = stored + (slots[:, None] * 2 * kv_heads + kv_head) * size + features
        keys = tl.load(at, seen[:, None] & (features < size), 0.0)
        values = tl.load(at + kv_heads * size, seen[:, None] & (features < size), 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * fading + tl.sum(weights, axis=1)
        total = tl.dot(
            weights.to(values.dtype), values, total * fading[:, None], input_precision="ieee"
        )
        peak = new_peak
        chunk += SPLITS

    places = (row * kv_heads * group + heads) * SPLITS + split
    tl.store(sums + places[:, None] * size + features, total, real)
    tl.store(peaks + places, peak, members < group)
    tl.store(masses + places, mass, members < group)


@triton.jit
def _merge(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    y: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """One head of one row. A split that saw nothing has a peak of minus infinity."""
    head, features = tl.program_id(0), tl.arange(0, padded_size)
    places = head * SPLITS + tl.arange(0, SPLITS)
    peak = tl.load(peaks + places)
    fading = tl.exp(peak - tl.max(peak, axis=0))
    parts = tl.load(
        sums + places[:, None] * size + features[None, :], features[None, :] < size, 0.0
    )
    total = tl.sum(parts * fading[:, None], axis=0)
    mass = tl.sum(tl.load(masses + places) * fading, axis=0)
    tl.store(y + head * size + features, total / mass, features < size)
