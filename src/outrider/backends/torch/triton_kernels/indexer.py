"""Sparse attention's indexer: it pools keys, scores the pools, and lists the slots of the best.

A score becomes an unsigned *merit* of the same order, so the choice is exact, whatever it holds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import IndexerMetadata, Selection
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import Indexer

PAGE, SIGN = tl.constexpr(PAGE_TOKENS), tl.constexpr(1 << 31)
_SMALLEST_DOT = 16
# The programs that score one row, the pools that each takes at once, and those chosen from at once.
_SCORERS, _SCORED, _COMPARED = 16, 64, 4096
# Rows take turns at a buffer of this many merits, so that memory does not grow with the context.
_MERITS = 1 << 24


def store_index_keys(
    keys: Tensor, gates: Tensor, gate_bias: Tensor, pools: Tensor, slots: Tensor
) -> None:
    size = keys.shape[1]
    cache = pools, slots, pools.stride(0), pools.shape[1] // 2, size, triton.next_power_of_2(size)
    launch(_store_index_keys, (len(keys),), keys, keys.stride(0), gates, gates.stride(0), *cache)
    launch(_pool_keys, (len(keys),), gate_bias, *cache)


def select_positions(
    queries: Tensor,
    head_weights: Tensor,
    pools: Tensor,
    metadata: IndexerMetadata,
    indexer: Indexer,
) -> Selection:
    rows, keys, (*sequences, longest) = len(queries), pools[:, -1], metadata
    slots = queries.new_empty(rows, indexer.most_selected, dtype=torch.int32)
    selection = Selection(slots, slots.new_empty(rows))
    most_pools = triton.next_power_of_2(triton.cdiv(longest, indexer.pool_size))
    merits = queries.new_empty(max(_MERITS, most_pools), dtype=torch.int32).view(-1, most_pools)
    for top in range(0, rows, len(merits)):
        count = min(len(merits), rows - top)
        shared = top, *sequences, merits, most_pools, indexer.pool_size, indexer.chosen_pools
        launch(
            _score_pools,
            (count, min(_SCORERS, triton.cdiv(most_pools, _SCORED))),
            *(queries, queries.stride(0), head_weights, head_weights.stride(0), keys, *shared),
            pool_stride=pools.stride(0),
            heads=indexer.heads,
            size=indexer.head_size,
            padded_heads=max(triton.next_power_of_2(indexer.heads), _SMALLEST_DOT),
            padded_size=max(triton.next_power_of_2(indexer.head_size), _SMALLEST_DOT),
            length=_SCORED,
            num_stages=2,
            num_warps=2 * pools.itemsize,
            fuses=False,  # or equal pools might round differently, by their places in the tile
        )
        launch(_select_pools, (count,), *selection, *shared, _COMPARED, num_warps=8)
    return selection


@triton.jit
def _store_index_keys(
    keys: tl.tensor,
    key_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    pools: tl.tensor,
    slots: tl.tensor,
    pool_stride: tl.constexpr,
    pool_size: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.arange(0, padded_size)
    slot, inside = tl.load(slots + row).to(tl.int64), features < size
    at = pools + slot // pool_size * pool_stride + slot % pool_size * size + features
    tl.store(at, tl.load(keys + row * key_stride + features, inside), inside)
    tl.store(at + pool_size * size, tl.load(gates + row * gate_stride + features, inside), inside)


@triton.jit
def _pool_keys(
    gate_bias: tl.tensor,
    pools: tl.tensor,
    slots: tl.tensor,
    pool_stride: tl.constexpr,
    pool_size: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    await_inputs()
    slot, features = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, padded_size)
    if slot % pool_size != pool_size - 1:
        return
    pool, inside = pools + slot // pool_size * pool_stride, features < size
    cells = tl.arange(0, pool_size)[:, None] * size + features
    gates = tl.load(pool + pool_size * size + cells, inside[None, :], 0.0).to(tl.float32)
    gates += tl.load(gate_bias + cells, inside[None, :], 0.0)
    weights = tl.exp(gates - tl.max(gates, axis=0))
    total = tl.sum(weights * tl.load(pool + cells, inside[None, :], 0.0), axis=0)
    tl.store(pool + 2 * pool_size * size + features, total / tl.sum(weights, axis=0), inside)


@triton.jit(do_not_specialize=["top", "weight_stride"])
def _score_pools(
    queries: tl.tensor,
    query_stride: tl.tensor,
    head_weights: tl.tensor,
    weight_stride: tl.tensor,
    pools: tl.tensor,
    top: tl.tensor,
    positions: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    merits: tl.tensor,
    most_pools: tl.tensor,
    pool_size: tl.constexpr,
    chosen: tl.constexpr,
    pool_stride: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_size: tl.constexpr,
    length: tl.constexpr,
) -> None:
    await_inputs()
    row = top + tl.program_id(0)
    complete, own_pages = (tl.load(positions + row) + 1) // pool_size, tl.load(page_lists + row)
    if complete <= chosen:
        return
    head, features = tl.arange(0, padded_heads)[None, :], tl.arange(0, padded_size)
    at = queries + row * query_stride + head * size + features[:, None]
    query = tl.load(at, (head < heads) & (features[:, None] < size), 0.0).to(pools.dtype.element_ty)
    weights = tl.load(head_weights + row * weight_stride + head, head < heads, 0.0)
    pool_keys = pools + features[None, :]
    for start in range(tl.program_id(1) * length, complete, tl.num_programs(1) * length):
        numbers = start + tl.arange(0, length)
        held = numbers < complete
        places = _slots(pages + own_pages, numbers * pool_size, held).to(tl.int64) // pool_size
        inside = held[:, None] & (features < size)
        keys = tl.load(pool_keys + places[:, None] * pool_stride, inside, 0.0)
        products = tl.dot(keys, query, input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0.0) * weights, axis=1)
        bits = scores.to(tl.uint32, bitcast=True)
        merit = tl.where(scores < 0, bits ^ 0xFFFFFFFF, bits | SIGN)  # -0.0 ties with 0.0
        tl.store(merits + tl.program_id(0) * most_pools + numbers, merit, held)


@triton.jit(do_not_specialize=["top"])
def _select_pools(
    slots: tl.tensor,
    counts: tl.tensor,
    top: tl.tensor,
    positions: tl.tensor,
    page_lists: tl.tensor,
    pages: tl.tensor,
    merits: tl.tensor,
    most_pools: tl.tensor,
    pool_size: tl.constexpr,
    chosen: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """Take the pools above the cut, and the first of those on it. Unscored pools all tie."""
    await_inputs()
    row, own_merits = top + tl.program_id(0), merits + tl.program_id(0) * most_pools
    seen, own_pages = tl.load(positions + row) + 1, pages + tl.load(page_lists + row)
    complete, within = seen // pool_size, tl.arange(0, pool_size)
    cut, above, scored = tl.zeros((), tl.uint32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    if complete > chosen:
        cut, above = _cut(own_merits, complete, chosen, length)
        scored = complete

    slots += row * ((chosen + 1) * pool_size - 1)
    listed, ties_left = tl.zeros((), tl.int32), chosen - above
    for start in range(0, complete, length):
        numbers = start + tl.arange(0, length)
        held = numbers < complete
        merit = tl.load(own_merits + numbers, numbers < scored, 0).to(tl.uint32)
        ties = (held & (merit == cut)).to(tl.int32)
        taken = (merit > cut) | ((ties > 0) & (tl.cumsum(ties, axis=0) <= ties_left))
        places = listed + tl.cumsum(taken.to(tl.int32), axis=0) - 1
        firsts = _slots(own_pages, numbers * pool_size, taken)
        for i in tl.static_range(pool_size):
            tl.store(slots + places * pool_size + i, firsts + i, taken)
        listed += tl.sum(taken.to(tl.int32), axis=0)
        ties_left -= tl.sum(ties, axis=0)
    is_open = within < seen % pool_size
    open_slots = _slots(own_pages, complete * pool_size + within, is_open)
    tl.store(slots + listed * pool_size + within, open_slots, is_open)
    tl.store(counts + row, listed * pool_size + seen % pool_size)


@triton.jit
def _cut(
    merits: tl.tensor, count: tl.tensor, chosen: tl.constexpr, length: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Find the merit of the last pool chosen, a bit at a time, and how many pools have more."""
    cut, above, bit = tl.zeros((), tl.uint32), tl.zeros((), tl.int32), tl.full((), SIGN, tl.uint32)
    for _ in range(32):
        reaching = tl.zeros((length,), tl.int32)
        for start in range(0, count, length):
            numbers = start + tl.arange(0, length)
            merit = tl.load(merits + numbers, numbers < count, 0).to(tl.uint32)
            reaching += (merit >= cut | bit).to(tl.int32)
        reached = tl.sum(reaching, axis=0)
        if reached >= chosen:
            cut |= bit
        else:
            above = reached
        bit >>= 1
    return cut, above


@triton.jit
def _slots(pages: tl.tensor, positions: tl.tensor, held: tl.tensor) -> tl.tensor:
    return tl.load(pages + positions // PAGE, held, 0) * PAGE + positions % PAGE
