"""The ways in which a matmul can be shared among programs. None of them changes a sum's order."""

from typing import NamedTuple

import torch
import triton

from outrider.backends.torch.planes import STRETCH, Planes
from outrider.backends.torch.weights import Weight

# The numbers of rows that have tiles of their own. The last stands for all above it.
HEIGHTS = (8, 16, 32, 64, 128, 256, 1024)
# With fewer programs than this, a large card's memory would wait for work.
_PROGRAMS, _WIDEST_ROUTER = 256, 512
_SMALLEST_TIMED = 1 << 20  # weights, below which any tile takes as long as its launch


class TritonTile(NamedTuple):
    """A program's share of the result, and how it is run.

    Attributes:
        depth: The inputs of one step, which for quantized weights is a stretch.
        spread: Each split of the inputs has a program of its own.
        ahead: The steps whose weights are asked for while the kernel before is still running.
    """

    rows: int
    columns: int = 64
    depth: int = STRETCH
    stages: int = 4
    warps: int = 4
    spread: bool = False
    ahead: int = 0


def height_for(weight: Weight, rows: int) -> int:
    each = triton.cdiv(rows, weight.fused.experts or 1)
    return next((height for height in HEIGHTS if height >= each), HEIGHTS[-1])


def usual_tile(weight: Weight, height: int) -> TritonTile:
    """Return a tile that fits every card. These all use one kind of tensor core instruction."""
    if weight.dtype == torch.float32:
        is_router = not weight.fused.experts and weight.fused.outputs <= _WIDEST_ROUTER
        return TritonTile(16, 32 if is_router else 64, stages=2, spread=is_router)
    rows = min(max(height, 16), 128)
    tile = TritonTile(rows, stages=4 if rows < 64 else 3 if rows < 128 else 2, ahead=8)
    few = not weight.fused.experts and weight.fused.outputs < _PROGRAMS * tile.columns
    return tile._replace(spread=few and rows < 64 and isinstance(weight.numbers, Planes))


def tiles_to_try(weight: Weight, height: int) -> list[TritonTile]:
    fused, usual = weight.fused, usual_tile(weight, height)
    is_small = fused.outputs * fused.inputs < _SMALLEST_TIMED
    if is_small or fused.experts or weight.dtype == torch.float32:
        return [usual]
    return [usual, *_other_tiles(weight, height, usual)]


def _other_tiles(weight: Weight, height: int, usual: TritonTile) -> list[TritonTile]:
    if isinstance(weight.numbers, Planes):
        if height <= 64:
            return [usual._replace(spread=not usual.spread), usual._replace(columns=128)]
        return [TritonTile(64, stages=3), TritonTile(128, 128, stages=3, warps=8)]
    if height <= 32:
        return [TritonTile(height, 32, 256, 4, 2, ahead=8), usual._replace(depth=256)]
    if height == 64:
        return [TritonTile(32, stages=6), TritonTile(64, 32, stages=5)]
    return [TritonTile(64), TritonTile(128, 128, 64, 4, 8), TritonTile(256, 128, 64, 3, 8)]
