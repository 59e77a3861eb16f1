"""The matmul, `x @ weight.T`, dense or grouped by expert.

It is split-K, by the weight's shape alone. Each split is added up in order, and then the
splits are. So a tile for more rows does the same sums, side by side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.backends.torch.weights import NIBBLES, Weight
from outrider.weights import blocks

BLOCK, STRETCH = tl.constexpr(blocks.BLOCK), tl.constexpr(512)
# With fewer programs than this, a large card's memory would wait for work.
_PROGRAMS, _MAX_SPLITS, _MIN_STEPS = 256, 8, 4


class TritonTile(NamedTuple):
    """A program's share of the result, and how it is run. `depth` inputs make one step."""

    rows: int
    columns: int = 64
    depth: int = 128
    stages: int = 4
    warps: int = 4


_TILES = TritonTile(16), TritonTile(32), TritonTile(64, stages=3), TritonTile(128, stages=2)
_FLOAT32_TILES = (TritonTile(16, depth=64, stages=2),)


def linear(
    x: Tensor, weight: Weight, residual: Tensor | None = None, bounds: Tensor | None = None
) -> Tensor:
    fused, x = weight.fused, x.to(weight.dtype)
    experts, outputs, inputs = fused.experts or 1, fused.outputs, fused.inputs
    tiles = _FLOAT32_TILES if weight.dtype == torch.float32 else _TILES
    tile = next((each for each in tiles if each.rows * experts >= len(x)), tiles[-1])
    splits = _splits(experts * outputs, inputs, tiles[0])
    allocate = x.new_empty if bounds is None else x.new_zeros
    sums = allocate(splits, len(x), outputs, dtype=torch.float32)
    addends = residual, 0 if residual is None else residual.stride(0)
    # Runs of rows come first, so that programs which read the same weights run together.
    runs = triton.cdiv(len(x), tile.rows) if bounds is None else experts
    launch(
        _matmul,
        (runs, triton.cdiv(outputs, tile.columns), splits),
        *(x, x.stride(0), len(x), bounds),
        *(weight.numbers, weight.scales, weight.bias),
        *(addends if splits == 1 else (None, 0)),
        sums,
        outputs=outputs,
        inputs=inputs,
        steps=triton.cdiv(inputs, splits * tile.depth),
        nibbles=fused.type in NIBBLES,
        height=tile.rows,
        width=tile.columns,
        depth=tile.depth,
        stages=tile.stages,
        num_warps=tile.warps,
    )
    if splits == 1:
        return sums[0]
    y = torch.empty_like(sums[0])
    grid = len(x), triton.cdiv(outputs, STRETCH.value)
    launch(_add_splits, grid, sums, *addends, y, outputs, splits)
    return y


def _splits(outputs: int, inputs: int, tile: TritonTile) -> int:
    wanted = _PROGRAMS // triton.cdiv(outputs, tile.columns)
    return max(1, min(wanted, _MAX_SPLITS, inputs // (_MIN_STEPS * tile.depth)))


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    row_count: tl.tensor,
    bounds: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.constexpr,
    steps: tl.constexpr,
    nibbles: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Compute one tile, transposed, since a tensor core's left side is too tall for a few rows."""
    await_inputs()
    run, split = tl.program_id(0), tl.program_id(2)
    columns = tl.program_id(1) * width + tl.arange(0, width)[:, None]
    weight_rows = tl.minimum(columns, outputs - 1).to(tl.int64)
    if bounds is None:
        top, stop = run * height, tl.minimum(run * height + height, row_count)
    else:
        top, stop = tl.load(bounds + run), tl.load(bounds + run + 1)
        weight_rows += run.to(tl.int64) * outputs

    while top < stop:
        rows = top + tl.arange(0, height)[None, :]
        own_x, live = x + rows * x_stride, rows < stop
        total = tl.zeros((width, height), tl.float32)
        for step in tl.range(steps, num_stages=stages):
            first = (split * steps + step) * depth
            if nibbles:  # a block's byte i holds its codes i and i + 16
                at = first // 2 + tl.arange(0, depth // 2)
                pairs = tl.load(numbers + weight_rows * (inputs // 2) + at, at < inputs // 2, 0)
                scale = _scales(scales, weight_rows, first, inputs, depth)
                k = at // (BLOCK // 2) * BLOCK + at % (BLOCK // 2)
                total = _add(total, _of_nibbles(pairs & 15, scale), own_x, live, k, inputs)
                k += BLOCK // 2
                total = _add(total, _of_nibbles(pairs >> 4, scale), own_x, live, k, inputs)
            else:
                k = first + tl.arange(0, depth)
                weights = tl.load(numbers + weight_rows * inputs + k, k < inputs, 0)
                if scales is not None:
                    scale = _scales(scales, weight_rows, first, inputs, depth)
                    weights = _scaled(weights.to(tl.uint8, bitcast=True) ^ 128, 128, scale)
                total = _add(total, weights, own_x, live, k, inputs)
        inside = live & (columns < outputs)
        if bias is not None:  # here, where the expert is known
            total += tl.where(split == 0, tl.load(bias + weight_rows), 0.0)
        total = _with_residual(total, residual, residual_stride, rows, columns, inside)
        tl.store(sums + (split * row_count + rows) * outputs + columns, total, inside)
        top += height


@triton.jit
def _add(
    total: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    inputs: tl.constexpr,
) -> tl.tensor:
    features = tl.load(x + k[:, None], live & (k[:, None] < inputs), 0.0)
    return tl.dot(weights.to(features.dtype), features, total, input_precision="ieee")


@triton.jit
def _scales(
    scales: tl.tensor, rows: tl.tensor, first: tl.tensor, inputs: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    block = first // BLOCK + tl.arange(0, depth // BLOCK)
    return tl.load(scales + rows * (inputs // BLOCK) + block, block < inputs // BLOCK, 0)


@triton.jit
def _scaled(codes: tl.tensor, zero: tl.constexpr, scale: tl.tensor) -> tl.tensor:
    """Return `(codes - zero) * scale`. In the low bits of 2 ** 23, a code needs no conversion."""
    whole = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)
    return _by_block(whole, scale.to(tl.float32))


@triton.jit
def _of_nibbles(codes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Dequantize Q4_0, or MXFP4 if the scales are bytes. See `Weight.floats`."""
    if scale.dtype == tl.uint8:
        bits = (codes.to(tl.uint16) & 7) << 9 | (codes.to(tl.uint16) & 8) << 12
        levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
        powers = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        weights = _by_block(levels, powers)
    else:
        weights = _scaled(codes, 8, scale)
    return weights


@triton.jit
def _by_block(levels: tl.tensor, scale: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(levels, scale.shape[0], scale.shape[1], levels.shape[1] // scale.shape[1])
    return tl.reshape(blocks * scale[:, :, None], levels.shape)


@triton.jit
def _add_splits(
    sums: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    y: tl.tensor,
    outputs: tl.tensor,
    splits: tl.constexpr,
) -> None:
    await_inputs()
    row, columns = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside = columns < outputs
    total = tl.zeros((STRETCH,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(sums + (split * tl.num_programs(0) + row) * outputs + columns, inside)
    total = _with_residual(total, residual, residual_stride, row, columns, inside)
    tl.store(y + row * outputs + columns, total, inside)


@triton.jit
def _with_residual(
    total: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if residual is not None:
        total += tl.load(residual + rows * residual_stride + columns, inside).to(tl.float32)
    return total
