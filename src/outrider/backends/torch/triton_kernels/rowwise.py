"""Norms, activations, rotations and stores. A program takes a stretch of one row."""

import torch
import triton
import triton.language as tl

from outrider.core.ops import Activation

STRETCH = tl.constexpr(1024)


def norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool
) -> torch.Tensor:
    y, size = x.new_empty(x.shape), len(weight)
    _norm[len(x), x.shape[1] // size](
        *(x, x.stride(0), weight, bias, epsilon, y),
        centered=centered,
        size=size,
        padded_size=triton.next_power_of_2(size),
    )
    return y


def activate(x: torch.Tensor, function: Activation, times: torch.Tensor | None) -> torch.Tensor:
    y, times_stride = x.new_empty(x.shape), 0 if times is None else times.stride(0)
    _activate[_stretches(x)](x, x.stride(0), times, times_stride, y, x.shape[1], function)
    return y


def rotate(
    x: torch.Tensor, waves: torch.Tensor, positions: torch.Tensor, head_size: int
) -> torch.Tensor:
    y = x.new_empty(x.shape)
    _rotate[_stretches(x)](
        x, x.stride(0), waves, positions, y, x.shape[1], head_size, waves.shape[2]
    )
    return y


def store(
    keys: torch.Tensor, values: torch.Tensor, stored: torch.Tensor, slots: torch.Tensor
) -> None:
    strides = keys.stride(0), values.stride(0)
    _store[_stretches(keys)](keys, values, *strides, stored, slots, keys.shape[1])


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
    row, part, features = tl.program_id(0), tl.program_id(1), tl.arange(0, padded_size)
    inside = features < size
    values = tl.load(x + row * stride + part * size + features, inside, 0.0)
    if centered:
        values = tl.where(inside, values - tl.sum(values, axis=0) / size, 0.0)
    values /= tl.sqrt(tl.sum(values * values, axis=0) / size + epsilon)
    values *= tl.load(weight + features, inside)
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
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    values = tl.load(x + row * stride + features, features < width, 0.0)
    if function == "silu":
        values *= tl.sigmoid(values)
    elif function == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is 2 sqrt(2 / pi)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        values = tl.maximum(values, 0.0)
    if times is not None:
        values *= tl.load(times + row * times_stride + features, features < width, 0.0)
    tl.store(y + row * width + features, values, features < width)


@triton.jit
def _rotate(
    x: tl.tensor,
    stride: tl.tensor,
    waves: tl.tensor,
    positions: tl.tensor,
    y: tl.tensor,
    width: tl.constexpr,
    head_size: tl.constexpr,
    half: tl.constexpr,
) -> None:
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    place = features % head_size
    turns, leads = (features < width) & (place < 2 * half), place < half
    own = x + row * stride + features
    partner = tl.load(own + tl.where(leads, half, -half), turns, 0.0)
    wave = waves + tl.load(positions + row) * 2 * half + place % half
    cos, sin = tl.load(wave, turns, 1.0), tl.load(wave + half, turns, 0.0)
    turned = tl.load(own, features < width, 0.0) * cos + tl.where(leads, -partner, partner) * sin
    tl.store(y + row * width + features, turned, features < width)


@triton.jit
def _store(
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    stored: tl.tensor,
    slots: tl.tensor,
    width: tl.constexpr,
) -> None:
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside = features < width
    at = stored + tl.load(slots + row).to(tl.int64) * 2 * width + features
    tl.store(at, tl.load(keys + row * key_stride + features, inside), inside)
    tl.store(at + width, tl.load(values + row * value_stride + features, inside), inside)
