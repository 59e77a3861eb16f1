"""Checks the matmul on a model's own weights, and finds the quickest tiles with the same bits."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import torch
import triton
import xxhash
from torch import Tensor

from outrider.backends.torch.device import Device, Graphs
from outrider.backends.torch.self_check import failure
from outrider.backends.torch.triton_kernels.matmul import matmul
from outrider.backends.torch.triton_kernels.tiles import (
    HEIGHTS,
    TritonTile,
    tiles_to_try,
    usual_tile,
)
from outrider.backends.torch.weights import Weight
from outrider.system.disk_cache import cached
from outrider.system.machine import usable_cores
from outrider.system.progress import stage

# This many layers' matrices are timed in turn, so that they are not found in the L2 cache.
_LAYERS, _REPLAYS, _ROUNDS = 12, 4, 3
_COMPARED_OUTPUTS = 256


def tune(device: Device, card: str, weights: Iterable[Weight], most_rows: int) -> None:
    """Fill in the weights' `tiles`. The choices are cached for a card and a set of shapes."""
    alike = defaultdict[object, list[Weight]](list)
    for each in weights:
        fused = each.fused
        alike[fused.type.name, each.dtype, fused.experts, fused.outputs, fused.inputs].append(each)
    heights = HEIGHTS[: 1 + sum(height < most_rows for height in HEIGHTS)]

    def choose() -> list[bytes]:
        with (
            stage(f"Tuning the kernels for {card}"),
            device.current(),
            ThreadPoolExecutor(usable_cores()) as pool,
        ):
            choices = [_choose(device, group, heights, pool) for group in alike.values()]
        return [json.dumps(choices).encode()]

    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    stamp = f"{triton.__version__} {xxhash.xxh64_hexdigest(sources)}"
    name = f"kernels/tiles-{xxhash.xxh64_hexdigest(ascii([card, heights, *alike]).encode())}.bin"
    choices = json.loads(bytes(cached(name, stamp, choose)))
    for group, tiles in zip(alike.values(), choices, strict=True):
        for weight in group:
            weight.tiles.update(zip(heights, tiles, strict=True))


def _choose(
    device: Device, group: Sequence[Weight], heights: Sequence[int], compilers: Executor
) -> list[TritonTile]:
    """Return a tile for each height. The lowest's usual tile defines the bits."""
    weight, random = group[0], torch.Generator(device.place).manual_seed(0)
    x = torch.randn(heights[-1], weight.fused.inputs, generator=random, device=device.place)
    x, first = x.to(weight.dtype), usual_tile(weight, HEIGHTS[0])
    expected = _product(x, weight, first)
    _require_right(x, weight, expected)

    def agrees(trial: tuple[int, TritonTile]) -> bool:
        rows, tile = trial
        try:
            with device.current():
                return bool(_product(x[:rows], weight, tile).equal(expected[:rows]))
        except triton.TritonError:  # Most often, the card has too little shared memory for it.
            return False

    sound = defaultdict[int, list[TritonTile]](list)
    trials = [(rows, tile) for rows in heights for tile in tiles_to_try(weight, rows)]
    for (rows, tile), has_agreed in zip(trials, compilers.map(agrees, trials), strict=True):
        sound[rows] += [tile] * has_agreed
    return [_quickest(device, group, x[:rows], sound[rows] or [first]) for rows in heights]


def _product(x: Tensor, weight: Weight, tile: TritonTile) -> Tensor:
    """Multiply by a matrix, or by its first expert."""
    bounds = None
    if experts := weight.fused.experts:
        bounds = torch.tensor([0, *[len(x)] * experts], dtype=torch.int32, device=x.device)
    return matmul(x, weight, tile, bounds=bounds)


def _require_right(x: Tensor, weight: Weight, product: Tensor) -> None:
    fused = weight.fused
    outputs = torch.arange(fused.outputs, device=x.device)[-_COMPARED_OUTPUTS:]
    expected = x.double() @ weight.floats(outputs).double().T
    expected += 0 if weight.bias is None else weight.bias[outputs]
    tolerance = max(4 * torch.finfo(weight.dtype).eps, 1e-4) * expected.norm()
    if not (product[:, outputs] - expected).norm() <= tolerance:
        raise failure(f"a {fused.type.name} matmul with {fused.matrices[0].name} is wrong")


def _quickest(
    device: Device, group: Sequence[Weight], x: Tensor, tiles: Sequence[TritonTile]
) -> TritonTile:
    def seconds(tile: TritonTile) -> float:
        def layers() -> None:
            for weight in group[:_LAYERS]:
                matmul(x, weight, tile)

        replay, times = Graphs().capture(layers) if device.has_graphs else layers, []
        for _ in range(_ROUNDS):
            device.wait()
            started = time.perf_counter()
            for _ in range(_REPLAYS):
                replay()
            device.wait()
            times.append(time.perf_counter() - started)
        return min(times)

    return min(tiles, key=seconds) if tiles[1:] else tiles[0]
