"""Hyper-connections. A program takes one row's coefficients, or a stretch of all its streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import HyperConnection

STRETCH = tl.constexpr(512)


def stream_coefficients(
    logits: Tensor, base: Tensor, scales: Tensor, connection: HyperConnection
) -> Tensor:
    y = logits.new_empty(logits.shape, dtype=torch.float32)
    launch(
        _stream_coefficients,
        (len(y),),
        *(logits, logits.stride(0), base, scales, connection.epsilon, y),
        iterations=connection.iterations,
        count=connection.streams,
        padded_count=triton.next_power_of_2(connection.streams),
        num_warps=1,
    )
    return y


def read_streams(streams: Tensor, coefficients: Tensor, count: int) -> Tensor:
    y = coefficients.new_empty(len(streams), width := streams.shape[1] // count)
    grid = len(y), triton.cdiv(width, STRETCH.value)
    launch(_read_streams, grid, streams, streams.stride(0), coefficients, y, count, width)
    return y


def write_streams(streams: Tensor, x: Tensor, coefficients: Tensor, count: int) -> Tensor:
    y, width = coefficients.new_empty(streams.shape), x.shape[1]
    grid = len(y), triton.cdiv(width, STRETCH.value)
    operands = streams, streams.stride(0), x, x.stride(0), coefficients
    launch(_write_streams, grid, *operands, y, count, triton.next_power_of_2(count), width)
    return y


@triton.jit(do_not_specialize=["stride"])
def _stream_coefficients(
    logits: tl.tensor,
    stride: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    y: tl.tensor,
    iterations: tl.constexpr,
    count: tl.constexpr,
    padded_count: tl.constexpr,
) -> None:
    await_inputs()
    logits += tl.program_id(0) * stride
    y += tl.program_id(0) * count * (count + 2)
    streams = tl.arange(0, padded_count)
    real = streams < count
    pre = _affine(logits, base, scales, streams, real)
    tl.store(y + streams, tl.sigmoid(pre) + epsilon, real)
    post = _affine(logits, base, scales + 1, count + streams, real)
    tl.store(y + count + streams, 2.0 * tl.sigmoid(post), real)

    cells, inside = (2 + streams[:, None]) * count + streams, real[:, None] & real
    mix = tl.where(real, _affine(logits, base, scales + 2, cells, inside), float("-inf"))
    mix = tl.exp(mix - tl.max(mix, axis=1, keep_dims=True))
    mix = tl.where(inside, mix / tl.sum(mix, axis=1, keep_dims=True) + epsilon, 0.0)
    for iteration in range(iterations):
        if iteration > 0:
            mix = tl.where(inside, mix / (tl.sum(mix, axis=1, keep_dims=True) + epsilon), 0.0)
        mix = tl.where(inside, mix / (tl.sum(mix, axis=0, keep_dims=True) + epsilon), 0.0)
    tl.store(y + cells, mix, inside)


@triton.jit
def _affine(
    logits: tl.tensor, base: tl.tensor, scale: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(logits + at, inside, 0.0) * tl.load(scale) + tl.load(base + at, inside, 0.0)


@triton.jit
def _read_streams(
    streams: tl.tensor,
    stride: tl.tensor,
    coefficients: tl.tensor,
    y: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    pre, total = coefficients + row * count * (count + 2), tl.zeros((STRETCH,), tl.float32)
    for i in tl.static_range(count):
        stream = tl.load(streams + row * stride + i * width + features, features < width)
        total += tl.load(pre + i) * stream
    tl.store(y + row * width + features, total, features < width)


@triton.jit
def _write_streams(
    streams: tl.tensor,
    stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    coefficients: tl.tensor,
    y: tl.tensor,
    count: tl.constexpr,
    padded_count: tl.constexpr,
    width: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    j, inside = tl.arange(0, padded_count)[:, None], features < width
    post = coefficients + row * count * (count + 2) + count + j
    total = tl.load(post, j < count) * tl.load(x + row * x_stride + features, inside)
    for i in tl.static_range(count):
        stream = tl.load(streams + row * stride + i * width + features, inside)
        total += tl.load(post + (1 + i) * count, j < count) * stream
    tl.store(y + (row * count + j) * width + features, total, (j < count) & inside)
