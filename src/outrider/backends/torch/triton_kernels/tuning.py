"""Checks the matmul on a model's own weights, and finds the quickest tiles with the same bits."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import triton
import xxhash
from torch import Tensor

from outrider.api.errors import ConfigError
from outrider.backends.torch.device import Device, Graphs
from outrider.backends.torch.triton_kernels.matmul import matmul
from outrider.backends.torch.triton_kernels.tiles import (
    HEIGHTS,
    TritonTile,
    other_tiles,
    usual_tile,
)
from outrider.backends.torch.weights import Weight
from outrider.system.disk_cache import cached
from outrider.system.machine import usable_cores
from outrider.system.progress import stage

_SMALLEST_TIMED = 1 << 20  # weights, below which any tile takes as long as its launch
# This many layers' matrices are timed in turn, so that they are not found in the L2 cache.
_LAYERS, _ROUNDS = 12, 3
_COMPARED_OUTPUTS = 256


def tune(device: Device, weights: Iterable[Weight], most_rows: int) -> None:
    """Fill in the weights' `tiles`."""
    alike: dict[tuple[object, ...], list[Weight]] = defaultdict(list)
    for weight in weights:
        fused = weight.fused
        alike[fused.type.name, weight.dtype, fused.experts, fused.outputs, fused.inputs].append(weight)
    heights = HEIGHTS[: 1 + sum(height < most_rows for height in HEIGHTS)]
    card, shapes = torch.cuda.get_device_name(device.place), repr([heights, *alike])

    def choose() -> list[bytes]:
        with stage(f"Tuning the kernels for {card}"):
            return [json.dumps(_choices(device, list(alike.values()), heights)).encode()]

    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    stamp = f"{version('triton')} {xxhash.xxh64_hexdigest(sources)}"
    name = f"kernels/tiles-{xxhash.xxh64_hexdigest(f'{card} {shapes}'.encode())}.bin"
    for group, tiles in zip(alike.values(), json.loads(bytes(cached(name, stamp, choose))), strict=True):
        for weight in group:
            weight.tiles.update(zip(heights, tiles, strict=True))


def _choices(
    device: Device, groups: Sequence[Sequence[Weight]], heights: Sequence[int]
) -> list[list[TritonTile]]:
    choices = []
    with device.current(), ThreadPoolExecutor(usable_cores()) as compilers:
        for group in groups:
            weight, random = group[0], torch.Generator(device.place).manual_seed(0)
            x = torch.randn(heights[-1], weight.fused.inputs, generator=random, device=device.place)
            x, first = x.to(weight.dtype), usual_tile(weight, HEIGHTS[0])
            expected = _checked(x, weight, first)
            agrees = partial(_agrees, device, weight, x, expected)
            trials = {n: {t: compilers.submit(agrees, n, t) for t in _tiles(weight, n)} for n in heights}
            sound = {n: [t for t, trial in own.items() if trial.result()] for n, own in trials.items()}
            choices.append([_quickest(device, group, x[:n], sound[n] or [first]) for n in heights])
    return choices


def _tiles(weight: Weight, height: int) -> list[TritonTile]:
    fused = weight.fused
    is_large = fused.outputs * fused.inputs >= _SMALLEST_TIMED
    is_timed = is_large and not fused.experts and weight.dtype != torch.float32
    return [usual_tile(weight, height), *(other_tiles(weight, height) if is_timed else ())]


def _product(x: Tensor, weight: Weight, tile: TritonTile) -> Tensor:
    """Multiply by a matrix, or by its first expert."""
    bounds = None
    if experts := weight.fused.experts:
        bounds = torch.tensor([0, *[len(x)] * experts], dtype=torch.int32, device=x.device)
    return matmul(x, weight, tile, bounds=bounds)


def _checked(x: Tensor, weight: Weight, tile: TritonTile) -> Tensor:
    """Return a product, part of which has been compared with PyTorch's."""
    product, fused = _product(x, weight, tile), weight.fused
    outputs = torch.arange(fused.outputs, device=x.device)[-_COMPARED_OUTPUTS:]
    expected = x.double() @ weight.floats(outputs).double().T
    expected += 0 if weight.bias is None else weight.bias[outputs]
    tolerance = max(4 * torch.finfo(weight.dtype).eps, 1e-4) * expected.norm()
    if not (product[:, outputs] - expected).norm() <= tolerance:
        raise ConfigError(
            f"the torch back end failed its self-check (a {fused.type.name} matmul with "
            f"{fused.matrices[0].name} is wrong); use --backend cpu"
        )
    return product


def _agrees(
    device: Device, weight: Weight, x: Tensor, expected: Tensor, rows: int, tile: TritonTile
) -> bool:
    try:
        with device.current():
            return bool(_product(x[:rows], weight, tile).equal(expected[:rows]))
    except triton.OutOfResources:  # The card has too little shared memory for the tile.
        return False


def _quickest(
    device: Device, group: Sequence[Weight], x: Tensor, tiles: Sequence[TritonTile]
) -> TritonTile:
    def layers(tile: TritonTile) -> None:
        for weight in group[:_LAYERS]:
            matmul(x, weight, tile)

    def milliseconds(tile: TritonTile) -> float:
        work = partial(layers, tile)
        replay = Graphs().capture(work) if device.has_graphs else work
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
        for mark in marks:
            replay()
            mark.record()
        device.wait()
        return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    return min(tiles, key=milliseconds) if tiles[1:] else tiles[0]
