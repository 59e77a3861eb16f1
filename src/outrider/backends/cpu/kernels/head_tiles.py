"""Products for heads that all share one key, as in MLA and its indexer.

Each head of a *tile* has a lane of its own. So keys may lie anywhere, no sum crosses lanes, and a
head's bits depend neither on the other heads nor on a key's place.
"""

from collections.abc import Sequence

from outrider.jit.emitter import F32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, minimum

VECTORS = 2
_MOST_POINTERS = 8


def tile_heads(isa: InstructionSet) -> int:
    return VECTORS * isa.lanes


def tile_height(isa: InstructionSet, vectors: int = VECTORS) -> int:
    """Return how many sums of this many vectors of heads fit the registers, as a power of two."""
    return min(1 << ((isa.sweep.accumulators // vectors).bit_length() - 1), _MOST_POINTERS)


def transpose_queries(
    isa: InstructionSet, queries: Pointer, heads_left: Value, size: Value, out: Pointer
) -> None:
    """Lay a tile's queries out as [feature][head], with zeros for the heads that it lacks."""
    width = tile_heads(isa)
    for feature in loop(size):
        (out + feature * width).store(constant(0, F32, width))
        for head in loop(minimum(heads_left, width)):
            out[feature * width + head] = queries[head * size + feature]


def add_products(
    isa: InstructionSet,
    totals: Sequence[Value],
    scalars: Sequence[Pointer],
    step: Value | int,
    vectors: Pointer,
    count: Value,
) -> list[Value]:
    """Return each `totals[i] + sum(scalars[i][k * step] * vectors[k])`, for k < `count`.

    The totals may have only a tile's first lanes.
    """
    width, sums = tile_heads(isa), [Variable(total) for total in totals]
    for k in loop(count):
        heads = (vectors + k * width).load(totals[0].lanes)
        for total, scalar in zip(sums, scalars, strict=True):
            total.value = isa.multiply_add(heads, scalar[k * step], total.value)
    return [total.value for total in sums]
