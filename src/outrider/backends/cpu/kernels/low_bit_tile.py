"""One block of a matmul's tile, for the types of under four bits."""

from collections.abc import Iterator, Sequence

from outrider.backends.cpu.formats import BlockLayout
from outrider.backends.cpu.kernels.activations import HalvedActivations, Record
from outrider.backends.cpu.low_bit_formats import LowBitFormat
from outrider.jit.dot_products import NeonMatrixDot
from outrider.jit.emitter import F32, I16, I32
from outrider.jit.flow import Variable
from outrider.jit.values import Value, constant


def add_low_bit_block(
    panels: LowBitFormat,
    layout: HalvedActivations,
    block: BlockLayout,
    records: Sequence[Record],
    totals: Sequence[Variable],
) -> None:
    """Do `total += scale * dot(codes, activations) - minimum * sum(activations)` for each half."""
    isa, dot, (multipliers, *of_minimums) = panels.isa, layout.dot, panels.multipliers(block)
    zero = constant(0, I32, isa.lanes)
    sums = [zero] * len(records)
    if panels.zero_point:
        offsets = (multipliers.view(I16) * -panels.zero_point).view(I32)
        sums = [isa.add_pair_products(zero, offsets, layout.sums(record)) for record in records]

    codes, halves = list(panels.all_codes(block)), (panels.words // 4).tolist()
    count = min(dot.longest_sum(panels.largest_code), panels.scheme.block // 4)
    for first, parts in _partial_dots(layout, codes, records, count):
        both = zip(sums, parts, strict=True)
        sums = [dot.add_times(exact, part, multipliers, halves[first]) for exact, part in both]

    for record, exact, total in zip(records, sums, totals, strict=True):
        scales = [half * layout.scale(record) for half in block.shared]
        if of_minimums:
            taken = isa.add_pair_products(zero, of_minimums[0], layout.sums(record))
            total.value = isa.multiply_add(taken.to(F32), -scales[1], total.value)
        total.value = isa.multiply_add(exact.to(F32), scales[0], total.value)


def _partial_dots(
    layout: HalvedActivations, codes: Sequence[Value], records: Sequence[Record], count: int
) -> Iterator[tuple[int, list[Value]]]:
    """For each `count` steps, yield the number of the first, and every row's sum over them."""
    dot, zero = layout.dot, constant(0, I32, layout.isa.lanes)
    pairs: list[list[Value]] = []
    if isinstance(dot, NeonMatrixDot) and len(records) >= dot.rows_worth_pairing:
        pairs = [layout.numbers_of_two(record) for record in records[:-1:2]]
    singles = [layout.numbers_by_four(record) for record in records[2 * len(pairs) :]]
    for first in range(0, len(codes), count):
        own, paired = codes[first : first + count], []
        for both in pairs:
            assert isinstance(dot, NeonMatrixDot)
            paired += dot.of_two_rows(own, both[first // 2 : (first + count) // 2])
        sums = [dot.start(zero)] * len(singles)
        for four in own:
            sums = [dot.add(each, four, next(x)) for each, x in zip(sums, singles, strict=True)]
        yield first, paired + sums
