"""RoPE, and stores to the KV cache. A program takes a few heads of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.kernels import KV_BLOCK, HeadNorms, KvCache, RopeTable
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch

LARGEST_CODE, BLOCK = tl.constexpr(127), tl.constexpr(KV_BLOCK)
_FEATURES_OF_A_PROGRAM = 512


def rotate(x: Tensor, rope: RopeTable, head_size: int, dtype: torch.dtype) -> Tensor:
    y, heads = x.new_empty(x.shape, dtype=dtype), x.shape[1] // head_size
    height, sizes = _sizes(rope, head_size)
    launch(_rotate, (len(x), triton.cdiv(heads, height)), x, x.stride(0), *rope, y, heads, *sizes)
    return y


def rotate_and_store(
    queries: Tensor | None,
    keys: Tensor,
    values: Tensor,
    rope: RopeTable,
    cache: KvCache,
    slots: Tensor,
    norms: HeadNorms,
) -> Tensor | None:
    slot_size, (kv_heads, size) = cache.entries.stride(0), cache.entries.shape[2:]
    heads = 0 if queries is None else queries.shape[1] // size
    rotated = None if queries is None else queries.new_empty(queries.shape, dtype=cache.dtype)
    height, sizes = _sizes(rope, size)
    launch(
        _rotate_and_store,
        (len(keys), triton.cdiv(kv_heads, height) + triton.cdiv(heads, height)),
        *(queries, 0 if queries is None else queries.stride(0), rotated),
        *(keys, keys.stride(0), values, values.stride(0), *norms, *rope),
        *(cache.entries, cache.scales, slots, slot_size, heads, kv_heads, *sizes),
        largest=torch.finfo(cache.dtype).max,
        num_warps=min(height, 4),
        fuses=False,
    )
    return rotated


def _sizes(rope: RopeTable, head_size: int) -> tuple[int, tuple[int, ...]]:
    padded = max(triton.next_power_of_2(head_size), KV_BLOCK)
    height = max(_FEATURES_OF_A_PROGRAM // padded, 1)
    return height, (head_size, rope.cos_sin.shape[2], height, padded)


@triton.jit
def _rotate(
    x: tl.tensor,
    stride: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    y: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    height: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    await_inputs()
    row, place = tl.program_id(0), tl.arange(0, padded_size)[None, :]
    head = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    inside, features = (head < heads) & (place < size), head * size + place
    own_cos_sin = cos_sin + tl.load(positions + row) * 2 * half
    rotated = _rotated(x + row * stride + features, inside, place, None, 0, own_cos_sin, size, half)
    tl.store(y + row * heads * size + features, rotated, inside)


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,
    query_stride: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    epsilon: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    slot_size: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    height: tl.constexpr,
    padded_size: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """The first programs of a row take its keys and values, and the others its queries."""
    row, place = tl.program_id(0), tl.arange(0, padded_size)[None, :]
    head = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    before_queries: tl.constexpr = (kv_heads + height - 1) // height * height
    await_inputs()
    angles = cos_sin + tl.load(positions + row) * 2 * half
    slot = tl.load(slots + row).to(tl.int64) * slot_size
    if tl.program_id(1) * height < before_queries:
        inside, features = (head < kv_heads) & (place < size), head * size + place
        value = tl.load(values + row * value_stride + features, inside, 0.0).to(tl.float32)
        own = keys + row * key_stride + features
        key = _rotated(own, inside, place, key_gains, epsilon, angles, size, half)
        # A masked NaN value would still spoil other rows' sums, so the NaN moves to its key.
        finite = tl.abs(value) <= largest
        key, value = tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)
        if scales is not None:
            blocks: tl.constexpr = (size + BLOCK - 1) // BLOCK
            block = tl.arange(0, padded_size // BLOCK)[None, :]
            own_scales = scales + slot // 4 + head * blocks + block
            real = (head < kv_heads) & (block < blocks)
            key = _quantized(key, own_scales, real)
            value = _quantized(value, own_scales + kv_heads * blocks, real)
        tl.store(entries + slot + features, key, inside)
        tl.store(entries + slot + kv_heads * size + features, value, inside)
    elif queries is not None:
        head -= before_queries
        inside, features = (head < heads) & (place < size), head * size + place
        own = queries + row * query_stride + features
        query = _rotated(own, inside, place, query_gains, epsilon, angles, size, half)
        tl.store(rotated + row * heads * size + features, query, inside)


@triton.jit
def _rotated(
    x: tl.tensor,
    inside: tl.tensor,
    place: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    cos_sin: tl.tensor,
    size: tl.constexpr,
    half: tl.constexpr,
) -> tl.tensor:
    """Apply RoPE to some heads, after an RMS norm if there are `gains`."""
    rotates, leads = place < 2 * half, place < half
    apart = tl.where(leads, half, -half)
    own = tl.load(x, inside, 0.0).to(tl.float32)
    partner = tl.load(x + apart, inside & rotates, 0.0).to(tl.float32)
    if gains is not None:
        factor = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / size + epsilon)
        own *= factor * tl.load(gains + place, place < size, 0.0)
        partner *= factor * tl.load(gains + place + apart, rotates, 0.0)
    if half > 0:
        cos = tl.load(cos_sin + place % half, rotates, 1.0)
        sin = tl.load(cos_sin + half + place % half, rotates, 0.0)
        own = own * cos + tl.where(leads, -partner, partner) * sin
    return own


@triton.jit
def _quantized(x: tl.tensor, scales: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Store each block's scale, which takes on any NaN, and return the codes."""
    blocks = tl.reshape(x, scales.shape[0], scales.shape[1], BLOCK)
    scale = tl.max(tl.where(blocks == blocks, tl.abs(blocks), float("inf")), axis=2) / LARGEST_CODE
    scale = tl.where(scale < float("inf"), scale, float("nan"))
    tl.store(scales, scale, real)
    codes = tl.where(scale[:, :, None] > 0, tl.floor(blocks / scale[:, :, None] + 0.5), 0.0)
    return tl.reshape(codes, x.shape)
