"""Norms, activations, rotations and stores. A program takes a stretch of one row."""

import torch
import triton
import triton.language as tl

from outrider.backends.torch.kernels import Turning
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.core.ops import Activation, Norm

STRETCH = tl.constexpr(1024)


def norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, kind: Norm, dtype: torch.dtype
) -> torch.Tensor:
    y, size = x.new_empty(x.shape, dtype=dtype), len(weight)
    launch(
        _norm,
        (len(x), x.shape[1] // size),
        *(x, x.stride(0), weight, bias, kind.epsilon, y),
        centered=kind.centered,
        size=size,
        padded_size=triton.next_power_of_2(size),
        num_warps=8 if size > 2048 else 4,
    )
    return y


def activate(
    x: torch.Tensor, function: Activation, times: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    y, times_stride = x.new_empty(x.shape, dtype=dtype), 0 if times is None else times.stride(0)
    launch(_activate, _stretches(x), x, x.stride(0), times, times_stride, y, x.shape[1], function)
    return y


def rotate_and_store(
    queries: torch.Tensor | None,
    keys: torch.Tensor,
    values: torch.Tensor,
    turning: Turning,
    stored: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor | None:
    turned = None if queries is None else stored.new_empty(queries.shape)
    launch(
        _rotate_and_store,
        _stretches(keys if queries is None else queries),
        *(queries, 0 if queries is None else queries.stride(0), turned),
        *(keys, keys.stride(0), values, values.stride(0), *turning, stored, slots),
        query_width=0 if queries is None else queries.shape[1],
        width=keys.shape[1],
        head_size=stored.shape[-1],
        half=turning.waves.shape[2],
        largest=torch.finfo(stored.dtype).max,
    )
    return turned


def _stretches(x: torch.Tensor) -> tuple[int, int]:
    return len(x), triton.cdiv(x.shape[1], STRETCH.value)


@triton.jit
def _norm(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    y: tl.tensor,
    centered: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    await_inputs()
    row, part, features = tl.program_id(0), tl.program_id(1), tl.arange(0, padded_size)
    inside = features < size
    gains = tl.load(weight + features, inside)
    values = _floats(x + row * stride + part * size + features, inside)
    if centered:
        values = tl.where(inside, values - tl.sum(values, axis=0) / size, 0.0)
    values = values / tl.sqrt(tl.sum(values * values, axis=0) / size + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + features, inside)
    tl.store(y + (row * tl.num_programs(1) + part) * size + features, values, inside)


@triton.jit
def _activate(
    x: tl.tensor,
    stride: tl.tensor,
    times: tl.tensor,
    times_stride: tl.tensor,
    y: tl.tensor,
    width: tl.constexpr,
    function: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    values = _floats(x + row * stride + features, features < width)
    if function == "silu":
        values *= tl.sigmoid(values)
    elif function == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is 2 sqrt(2 / pi)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        values = tl.maximum(values, 0.0)
    if times is not None:
        values *= _floats(times + row * times_stride + features, features < width)
    tl.store(y + row * width + features, values, features < width)


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,
    query_stride: tl.tensor,
    turned: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    waves: tl.tensor,
    positions: tl.tensor,
    stored: tl.tensor,
    slots: tl.tensor,
    query_width: tl.constexpr,
    width: tl.constexpr,
    head_size: tl.constexpr,
    half: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside, place = features < width, features % head_size
    wave = waves + tl.load(positions + row) * 2 * half
    at = stored + tl.load(slots + row).to(tl.int64) * 2 * width + features
    key = _turned(keys + row * key_stride + features, inside, place, wave, half)
    value = _floats(values + row * value_stride + features, inside)
    if queries is not None:
        asked = features < query_width
        query = _turned(queries + row * query_stride + features, asked, place, wave, half)
        tl.store(turned + row * query_width + features, query, asked)
    # A value that is not finite spoils its key instead, which only those who see it meet.
    finite = tl.abs(value) <= largest
    tl.store(at, tl.where(finite, key, float("nan")), inside)
    tl.store(at + width, tl.where(finite, value, 0.0), inside)


@triton.jit
def _turned(
    x: tl.tensor, inside: tl.tensor, place: tl.tensor, wave: tl.tensor, half: tl.constexpr
) -> tl.tensor:
    own = _floats(x, inside)
    if half > 0:
        turns, leads = inside & (place < 2 * half), place < half
        partner = _floats(x + tl.where(leads, half, -half), turns)
        cos = tl.load(wave + place % half, turns, 1.0)
        sin = tl.load(wave + half + place % half, turns, 0.0)
        own = own * cos + tl.where(leads, -partner, partner) * sin
    return own


@triton.jit
def _floats(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside, 0.0).to(tl.float32)
