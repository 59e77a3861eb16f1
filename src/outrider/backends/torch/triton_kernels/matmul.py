"""The matmul, `x @ weight.T`, dense or grouped by expert.

The order of an output's sum depends on nothing but the weights' type and the number of inputs.
Each split of the inputs is added up in order, and then the splits are. A tile only decides which
program does which of those sums.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.codings import CODINGS
from outrider.backends.torch.planes import STRETCH, Planes
from outrider.backends.torch.triton_kernels.dequantize import BAND, dequantized, place_of, unit_of
from outrider.backends.torch.triton_kernels.launching import (
    await_previous,
    launch,
    prefetch,
    start_next,
)
from outrider.backends.torch.triton_kernels.rowwise import activated
from outrider.backends.torch.triton_kernels.tiles import TritonTile, height_for, usual_tile
from outrider.backends.torch.weights import Weight
from outrider.models.specs import Activation

# The most splits, and the fewest stretches in one. Dequantizing needs more threads than a matrix
# has outputs. So does float32, which has no tensor cores, and in a router very few outputs.
_QUANTIZED_SPLITS, _FLOAT32_SPLITS, _NO_SPLITS = (4, 4), (16, 2), (1, 1)
_MOST_SPREAD_TILES = 1 << 16


def linear(
    x: Tensor, weight: Weight, residual: Tensor | None = None, bounds: Tensor | None = None
) -> Tensor:
    return matmul(x, weight, _tile_for(weight, len(x)), residual, bounds)


def gated(
    x: Tensor,
    weight: Weight,
    function: Activation,
    dtype: torch.dtype,
    bounds: Tensor | None = None,
) -> Tensor:
    return matmul(x, weight, _tile_for(weight, len(x)), None, bounds, function, dtype)


def matmul(
    x: Tensor,
    weight: Weight,
    tile: TritonTile,
    residual: Tensor | None = None,
    bounds: Tensor | None = None,
    function: Activation | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    fused, x, steps = weight.fused, x.to(weight.dtype), triton.cdiv(weight.fused.inputs, STRETCH)
    if isinstance(weight.numbers, Planes):
        most, shortest = _QUANTIZED_SPLITS
    else:
        most, shortest = _FLOAT32_SPLITS if weight.dtype == torch.float32 else _NO_SPLITS
    split_steps = max(triton.cdiv(steps, most), shortest)
    outputs, splits = fused.outputs // (2 if function else 1), triton.cdiv(steps, split_steps)
    # Runs of rows come first, so that programs which read the same weights run together.
    runs = triton.cdiv(len(x), tile.rows) if bounds is None else fused.experts
    grid = runs, triton.cdiv(fused.outputs, tile.columns)
    sums = arrivals = None
    if tile.spread and splits > 1 and grid[0] * grid[1] <= _MOST_SPREAD_TILES:
        sums = x.new_empty(splits, len(x), fused.outputs, dtype=torch.float32)
        arrivals = _arrivals(x.device)
    y = (x.new_empty if bounds is None else x.new_zeros)(len(x), outputs, dtype=dtype)
    launch(
        _matmul,
        (*grid, 1 if sums is None else splits),
        *(x, x.stride(0), len(x), bounds, weight.numbers, weight.bias),
        *(residual, 0 if residual is None else residual.stride(0), y, sums, arrivals),
        *(
            outputs,
            fused.inputs,
            split_steps,
            tile.ahead,
            CODINGS.get(fused.type),
            function,
            splits,
        ),
        ragged=fused.inputs % tile.depth > 0,
        height=tile.rows,
        width=tile.columns,
        depth=tile.depth,
        stages=tile.stages,
        num_warps=tile.warps,
        fuses=False,  # or tiles might round their last steps differently
    )
    return y


def _tile_for(weight: Weight, rows: int) -> TritonTile:
    height = height_for(weight, rows)
    return TritonTile(*weight.tiles.get(height) or usual_tile(weight, height))


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Return a count for each tile, of its splits that are done. The last sets it back to 0."""
    return torch.zeros(_MOST_SPREAD_TILES, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["row_count", "split_steps", "ahead"])
def _matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    row_count: tl.tensor,
    bounds: tl.tensor,
    numbers: "tl.tensor | tl.tuple",
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    y: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    split_steps: tl.tensor,
    ahead: tl.tensor,
    coding: tl.constexpr,
    function: tl.constexpr,
    splits: tl.constexpr,
    ragged: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Compute one tile, transposed, since a tensor core's left side is too tall for a few rows."""
    run, split, steps = tl.program_id(0), tl.program_id(2), tl.cdiv(inputs, depth)
    lanes = tl.program_id(1) * width + tl.arange(0, width)[:, None]
    if function is None:
        columns, all_outputs, skipped = lanes, outputs, 0
    else:  # A thread holds the lanes i and i + 8, so those are an output's gate and its up.
        columns, all_outputs = lanes // 16 * 8 + lanes % 8, 2 * outputs
        skipped = lanes // 8 % 2 * outputs
    weight_rows = (tl.minimum(columns, outputs - 1) + skipped).to(tl.int64)
    first, last = 0, steps
    if sums is not None:
        first, last = split * split_steps, tl.minimum((split + 1) * split_steps, steps)
    if bounds is None and not ragged:
        count = tl.minimum(ahead, last - first)
        _prefetch_steps(numbers, weight_rows, first, count, steps, coding, depth)
    await_previous()
    start_next()
    if bounds is None:
        top, stop = run * height, tl.minimum(run * height + height, row_count)
    else:
        top, stop = tl.load(bounds + run), tl.load(bounds + run + 1)
        weight_rows += run.to(tl.int64) * all_outputs

    while top < stop:
        rows = top + tl.arange(0, height)[None, :]
        own_x, live = x + rows * x_stride, rows < stop
        total = tl.zeros((width, height), tl.float32)
        earlier = tl.zeros((width, height), tl.float32)
        for step in tl.range(first, last, num_stages=stages):
            k = step * depth + tl.arange(0, depth)
            held = k < inputs if ragged else tl.full((depth,), True, tl.int1)
            features = tl.load(own_x + k[:, None], live & held[:, None], 0.0)
            if coding is None:
                weights = tl.load(numbers + weight_rows * inputs + k, held[None, :], 0.0)
            else:
                weights = dequantized(numbers, weight_rows, step, steps, coding, features.dtype)
            total = tl.dot(weights, features, total, input_precision="ieee")
            if sums is None and splits > 1:  # noqa: SIM102, since only this is known when compiling
                if (step + 1) % split_steps == 0:
                    earlier += total
                    total = tl.zeros((width, height), tl.float32)
        inside, finishes = live & (columns < outputs), True
        if sums is not None:
            own_sums, apart = sums + rows * all_outputs + weight_rows, row_count * all_outputs
            total, finishes = _joined(total, own_sums, apart, inside, arrivals, splits)
        elif splits > 1:
            total += earlier
        if finishes:
            if coding is not None:
                total *= unit_of(numbers.superscales, weight_rows, x.dtype.element_ty)
            if bias is not None:
                total += tl.load(bias + weight_rows)
            if residual is not None:
                total += tl.load(residual + rows * residual_stride + columns, inside).to(tl.float32)
            if function is None:
                tl.store(y + rows.to(tl.int64) * outputs + columns, total, inside)
            else:
                _store_gated(y + rows * outputs, total, live, outputs, function)
        top += height


@triton.jit
def _prefetch_steps(
    numbers: "tl.tensor | tl.tuple",
    rows: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    coding: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    size: tl.constexpr = depth if coding is None else depth // coding.run * coding.low_bits // 32
    if coding is None:
        start, places = numbers, rows * steps + first
    else:  # A band's steps lie together, and each of its rows asks for an equal part of them.
        start = numbers.low
        places = place_of(rows // BAND * BAND, first, steps) + rows % BAND * count
    if count > 0:
        element_bytes: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
        prefetch(start + places * size, count * size * element_bytes)


@triton.jit
def _joined(
    total: tl.tensor,
    sums: tl.tensor,
    apart: tl.tensor,
    inside: tl.tensor,
    arrivals: tl.tensor,
    splits: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Leave a split's total for the tile's other programs. The last to come adds them all."""
    tl.store(sums + tl.program_id(2) * apart, total, inside)
    tl.debug_barrier()
    count = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    is_last = tl.atomic_add(count, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(count, 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(splits):
            total += tl.load(sums + split * apart, inside, cache_modifier=".cg")
    return total, is_last


@triton.jit
def _store_gated(
    y: tl.tensor, total: tl.tensor, live: tl.tensor, outputs: tl.tensor, function: tl.constexpr
) -> None:
    width: tl.constexpr = total.shape[0] // 2
    height: tl.constexpr = total.shape[1]
    gates, ups = tl.split(tl.permute(tl.reshape(total, width // 8, 2, 8, height), 0, 2, 3, 1))
    columns = tl.program_id(1) * width + tl.arange(0, width)[:, None]
    result = tl.reshape(activated(gates, ups, function), width, height)
    tl.store(y + columns, result, live & (columns < outputs))
