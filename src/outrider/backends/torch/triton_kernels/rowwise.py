"""Norms, activations and stores of recurrent inputs. A program takes a stretch of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import GLU_CAP, GLU_SHARPNESS, LEAST_SQUARE, Activation, Norm

STRETCH = tl.constexpr(1024)
CAP, SHARPNESS = tl.constexpr(GLU_CAP), tl.constexpr(GLU_SHARPNESS)
FLOOR = tl.constexpr(LEAST_SQUARE)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, kind: Norm, dtype: torch.dtype) -> Tensor:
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


def activate(x: Tensor, function: Activation, times: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = x.new_empty((x if times is None else times).shape, dtype=dtype)
    launch(
        _activate,
        (len(y), triton.cdiv(y.shape[1], STRETCH.value)),
        *(x, x.stride(0), times, 0 if times is None else times.stride(0), y),
        width=y.shape[1],
        step=int(x.shape[1] > 1),
        function=function,
        fuses=False,  # as in a gated matmul
    )
    return y


def store_inputs(
    x: Tensor, forgetting: Tensor, writing: Tensor, stored: Tensor, slots: Tensor
) -> None:
    launch(
        _store_inputs,
        (len(x), triton.cdiv(max(x.shape[1], forgetting.shape[1]), STRETCH.value)),
        *(x, x.stride(0), forgetting, forgetting.stride(0), writing, writing.stride(0)),
        *(stored, slots),
        channels=x.shape[1],
        decays=forgetting.shape[1],
        heads=writing.shape[1],
    )


@triton.constexpr_function
def _name(function: str) -> str:
    """Undo `with_limit`. Triton lets this call no other function of ours."""
    return function.partition(":")[0]


@triton.constexpr_function
def _limit(function: str) -> float | None:
    return float(function.partition(":")[2]) if ":" in function else None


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
    gains = tl.load(weight + features, inside)  # No kernel writes these.
    await_inputs()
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
    step: tl.constexpr,
    function: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    values = _floats(x + row * stride + features * step, features < width)
    factors = None
    if times is not None:
        factors = _floats(times + row * times_stride + features, features < width)
    tl.store(y + row * width + features, activated(values, factors, function), features < width)


@triton.jit
def activated(values: tl.tensor, factors: tl.tensor, function: tl.constexpr) -> tl.tensor:
    limit: tl.constexpr = _limit(function)
    if limit is not None:
        values = tl.where(values > limit, limit, values)
        if factors is not None:
            factors = _clipped(factors, limit)
    return _activated(values, factors, _name(function))


@triton.jit
def _activated(values: tl.tensor, factors: tl.tensor, function: tl.constexpr) -> tl.tensor:
    if function == "silu":
        values *= tl.sigmoid(values)
    elif function == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is 2 sqrt(2 / pi)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif function == "sigmoid":
        values = tl.sigmoid(values)
    elif function == "tanh":
        values = tanh(values)
    elif function == "capped_glu":
        values = tl.where(values > CAP, CAP, values)
        values *= tl.sigmoid(values * SHARPNESS)
    elif function == "root_sigmoid":
        root = tl.sqrt(tl.maximum(tl.abs(values), FLOOR))
        values = tl.sigmoid(tl.where(values < 0, -root, tl.where(values > 0, root, values)))
    elif function == "relu":
        values = tl.maximum(values, 0.0)
    else:
        tl.static_assert(function == "identity")
    if factors is not None:
        if function == "capped_glu":
            factors = _clipped(factors, CAP) + 1.0
        values *= factors
    return values


@triton.jit
def _clipped(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """Keep a NaN, which `tl.clamp` would hide."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Use the series near zero, where `1 - exp` would lose its digits."""
    near, square, fall = tl.abs(x) < 0.3, x * x, tl.exp(-2.0 * tl.abs(x))
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    far = (1.0 - fall) / (1.0 + fall)
    return tl.where(near, x + x * square * series, tl.where(x < 0, -far, far))


@triton.jit
def _store_inputs(
    x: tl.tensor,
    stride: tl.tensor,
    forgetting: tl.tensor,
    forgetting_stride: tl.tensor,
    writing: tl.tensor,
    writing_stride: tl.tensor,
    stored: tl.tensor,
    slots: tl.tensor,
    channels: tl.constexpr,
    decays: tl.constexpr,
    heads: tl.constexpr,
) -> None:
    await_inputs()
    row, features = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    at = stored + tl.load(slots + row).to(tl.int64) * (channels + decays + heads) + features
    inside, decay, gate = features < channels, features < decays, features < heads
    tl.store(at, _floats(x + row * stride + features, inside), inside)
    tl.store(at + channels, _floats(forgetting + row * forgetting_stride + features, decay), decay)
    tl.store(at + channels + decays, _floats(writing + row * writing_stride + features, gate), gate)


@triton.jit
def _floats(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside, 0.0).to(tl.float32)
