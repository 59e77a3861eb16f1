"""LoRA's two small matmuls: `hidden = scale * x @ A.T` shrinks, and `out += hidden @ B.T` expands.

A *span* is a run of rows with the same adapters, and a row without any is in none. An item is one
part of one matrix for one span. A row's sums have the same order in any span, tile or part.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from itertools import product
from typing import NamedTuple

from outrider.jit.emitter import F32, I16, I32, I64
from outrider.jit.flow import Variable, loop, out_of_line, specialized
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import FloatRows, Int, Ints, Kernel, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, minimum
from outrider.weights.blocks import BLOCK

PARTS = 8
# A is stored as [rank / RANKS, inputs / lanes, RANKS, lanes], B as [outputs / BLOCK, rank, BLOCK].
RANKS = 4
_TILE_ROWS = 3  # With four vectors of sums each, they leave AVX2 four registers.
_PREFETCH_BYTES = 2048


class AdapterSpan(IntEnum):
    """The words of a span. `USES` is the address of its `USE_COUNT` adapters' `Use`s."""

    FIRST_ROW = 0
    HEIGHT = 1
    USES = 2
    USE_COUNT = 3


class Use(IntEnum):
    """The address of an adapter's `Pair`s, which go by matrix number, and its scale's bits."""

    PAIRS = 0
    SCALE = 1


class Pair(IntEnum):
    """One adapter's A and B for one matrix. `RANK` is 0 if it leaves that matrix alone.

    `HIDDEN` is the address of [row, rank] floats. `UNIT` has the bits of a factor of B @ A.
    """

    A = 0
    B = 1
    RANK = 2
    HIDDEN = 3
    UNIT = 4


class Site(IntEnum):
    """One matrix of a matmul: its number, its first column in the results, and its blocks there."""

    MATRIX = 0
    COLUMN = 1
    BLOCKS = 2


class _Job(NamedTuple):
    first_row: Value
    stop_row: Value
    site: Pointer
    part: Value
    pair: Pointer
    scale: Value

    def share_of(self, count: Value) -> Iterator[Value]:
        return loop(count * (self.part + 1) // PARTS, start=count * self.part // PARTS)

    def tiles(self) -> Iterator[tuple[Value, int]]:
        for row in loop(self.stop_row, start=self.first_row, step=_TILE_ROWS):
            for height in specialized(minimum(self.stop_row - row, _TILE_ROWS), _TILE_ROWS):
                yield row, height


def lora_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    kernels = {}
    for bits in 16, 32:
        kernels[f"lora_shrink_f{bits}"] = Kernel(partial(shrink, isa, bits))
        kernels[f"lora_expand_f{bits}"] = Kernel(partial(expand, isa, bits))
    return kernels


def shrink(
    isa: InstructionSet,
    bits: int,
    task: Task,
    *,
    spans: Ints,
    sites: Ints,
    site_count: Int,
    x: FloatRows,
    width: Int,
) -> None:
    for job in _jobs(task, spans, sites, site_count):
        rank, hidden = job.pair[Pair.RANK], Pointer.at(job.pair[Pair.HIDDEN], F32)
        scale = job.scale * _float(job.pair[Pair.UNIT])
        for chunk in job.share_of(rank // RANKS):
            a = _numbers(job.pair[Pair.A], bits) + chunk * RANKS * width
            for row, height in job.tiles():
                out = hidden + row * rank + chunk * RANKS
                tile = partial(_shrink_tile, isa, height)
                out_of_line(tile, a, x[row], x.stride, width, scale, out, rank)


def expand(
    isa: InstructionSet,
    bits: int,
    task: Task,
    *,
    spans: Ints,
    sites: Ints,
    site_count: Int,
    out: FloatRows,
) -> None:
    for job in _jobs(task, spans, sites, site_count):
        rank, hidden = job.pair[Pair.RANK], Pointer.at(job.pair[Pair.HIDDEN], F32)
        for block in job.share_of(job.site[Site.BLOCKS] * minimum(rank, 1)):
            b = _numbers(job.pair[Pair.B], bits) + block * rank * BLOCK
            for row, height in job.tiles():
                corner = out[row] + job.site[Site.COLUMN] + block * BLOCK
                tile = partial(_expand_tile, isa, height)
                out_of_line(tile, b, hidden + row * rank, rank, corner, out.stride)


def _jobs(task: Task, spans: Pointer, sites: Pointer, site_count: Value) -> Iterator[_Job]:
    """Yield each item once for each of its span's adapters, in the order of their ids."""
    for item in task.items():
        span = spans + item // PARTS // site_count * len(AdapterSpan)
        site, first = sites + item // PARTS % site_count * len(Site), span[AdapterSpan.FIRST_ROW]
        for index in loop(span[AdapterSpan.USE_COUNT]):
            use = Pointer.at(span[AdapterSpan.USES], I64) + index * len(Use)
            pair = Pointer.at(use[Use.PAIRS], I64) + site[Site.MATRIX] * len(Pair)
            scale = _float(use[Use.SCALE])
            yield _Job(first, first + span[AdapterSpan.HEIGHT], site, item % PARTS, pair, scale)


def _shrink_tile(
    isa: InstructionSet,
    height: int,
    a: Pointer,
    x: Pointer,
    stride: Value,
    width: Value,
    scale: Value,
    out: Pointer,
    rank: Value,
) -> None:
    sums = _zeros(isa, height, RANKS)
    for feature in loop(width, step=isa.lanes):
        inputs = [(x + stride * row + feature).load(isa.lanes) for row in range(height)]
        for k, weights in enumerate(_vectors(isa, a + feature * RANKS, RANKS)):
            for row in range(height):
                sums[row, k].value = isa.multiply_add(weights, inputs[row], sums[row, k].value)
    for (row, k), total in sums.items():
        out[rank * row + k] = total.value.sum() * scale


def _expand_tile(
    isa: InstructionSet,
    height: int,
    b: Pointer,
    hidden: Pointer,
    rank: Value,
    out: Pointer,
    stride: Value,
) -> None:
    sums = _zeros(isa, height, BLOCK // isa.lanes)
    for k in loop(rank):
        inputs = [hidden[rank * row + k] for row in range(height)]
        for v, weights in enumerate(_vectors(isa, b + k * BLOCK, BLOCK // isa.lanes)):
            for row in range(height):
                sums[row, v].value = isa.multiply_add(weights, inputs[row], sums[row, v].value)
    for (row, v), total in sums.items():
        place = out + stride * row + v * isa.lanes
        place.store(place.load(isa.lanes) + total.value)


def _zeros(isa: InstructionSet, height: int, width: int) -> dict[tuple[int, int], Variable]:
    places = product(range(height), range(width))
    return {place: Variable(constant(0, F32, isa.lanes)) for place in places}


def _vectors(isa: InstructionSet, weights: Pointer, count: int) -> Iterator[Value]:
    """Load vectors of weights as floats, and prefetch further along the stream."""
    size = 2 if weights.element == I16 else 4
    for byte in range(0, count * isa.lanes * size, CACHE_LINE):
        (weights + (byte + _PREFETCH_BYTES) // size).prefetch()
    for vector in range(count):
        loaded = (weights + vector * isa.lanes).load(isa.lanes)
        yield loaded if loaded.is_float else isa.from_half(loaded)


def _numbers(address: Value, bits: int) -> Pointer:
    return Pointer.at(address, I16 if bits == 16 else F32)


def _float(word: Value) -> Value:
    return word.to(I32).view(F32)
