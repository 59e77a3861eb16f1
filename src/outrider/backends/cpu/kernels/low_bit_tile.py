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
    isa, (multipliers, *of_minimums) = panels.isa, panels.multipliers(block)
    offsets = (multipliers.view(I16) * -panels.zero_point).view(I32)
    zero = constant(0, I32, isa.lanes)
    sums = _multiplied_dots(panels, layout, block, records, multipliers)
    for record, exact, total in zip(records, sums, totals, strict=True):
        if panels.zero_point:
            exact = isa.add_pair_products(exact, offsets, layout.sums(record))
        product = exact.to(F32) * block.shared[0]
        if of_minimums:
            taken = isa.add_pair_products(zero, of_minimums[0], layout.sums(record))
            product = isa.multiply_add(taken.to(F32), -block.shared[1], product)
        total.value = isa.multiply_add(product, layout.scale(record), total.value)


def _multiplied_dots(
    panels: LowBitFormat,
    layout: HalvedActivations,
    block: BlockLayout,
    records: Sequence[Record],
    multipliers: Value,
) -> Iterator[Value]:
    """Hold the block's codes in registers, and take a row, or two, at a time past them."""
    dot, zero = layout.dot, constant(0, I32, panels.isa.lanes)
    codes, halves = list(panels.all_codes(block)), (panels.words // 4).tolist()
    if isinstance(dot, NeonMatrixDot) and len(records) >= dot.rows_worth_pairing:
        while len(records) >= 2:
            x = layout.numbers_of_two(records[0])
            both = dot.of_two_rows(codes[:4], x[:2]), dot.of_two_rows(codes[4:], x[2:])
            for early, late in zip(*both, strict=True):
                exact = dot.add_times(zero, early, multipliers, halves[0])
                yield dot.add_times(exact, late, multipliers, halves[4])
            records = records[2:]
    run = min(dot.longest_sum(panels.largest_code), panels.scheme.block // 4)
    for record in records:
        exact, inputs = zero, layout.numbers_by_four(record)
        for first in range(0, len(codes), run):
            partial = dot.start(zero)
            for four_codes in codes[first : first + run]:
                partial = dot.add(partial, four_codes, next(inputs))
            exact = dot.add_times(exact, partial, multipliers, halves[first])
        yield exact
