"""The matmul, `out = activations @ weights.T + bias + residual`, and the embedding lookup.

A tile keeps one panel's totals for a few rows in registers, and reads each weight once for all of
them. Every tile adds its blocks in the same order, so a row's result is the same in any tile.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from outrider.backends.cpu.formats import BlockFormat, BlockLayout, PanelFormat
from outrider.backends.cpu.kernels.activations import (
    Activations,
    HalvedActivations,
    Int8Activations,
    Record,
)
from outrider.backends.cpu.kernels.low_bit_tile import add_low_bit_block
from outrider.backends.cpu.kernels.row_groups import RowGroups
from outrider.backends.cpu.low_bit_formats import LowBitFormat
from outrider.jit.dot_products import NeonMatrixDot
from outrider.jit.emitter import F32, I32
from outrider.jit.flow import Variable, loop, out_of_line, repeat_while, specialized, when
from outrider.jit.kernel import Bytes, FloatRows, Int, Ints, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, maximum, minimum, select
from outrider.system.arrays import ceil_div

# In prefill, each tile of rows passes over a *band* of panels that stays in the L2 cache. Panel by
# panel, the activations of all rows would come from the shared L3 again and again.
_BAND_BYTES = 128 << 10


def matmul(
    panels: PanelFormat,
    layout: Activations,
    task: Task,
    *,
    weights: Bytes,
    panel_count: Int,
    bias: FloatRows,
    activations: Bytes,
    rows: Ints,
    width: Int,
    residual: FloatRows,
    out: FloatRows,
) -> None:
    """Multiply one panel by one row group for each item. `residual` may be null."""
    isa, panel_bytes = panels.isa, panels.panel_bytes(width)
    lanes, item = isa.lanes, Variable(task.first)
    with repeat_while(lambda: item.value < task.last):
        row_group, panel = RowGroups(rows)[item.value // panel_count], item.value % panel_count
        first = weights + (row_group.matrix * panel_count + panel) * panel_bytes
        tiles = (row_group.height + (isa.tile.rows - 1)) // isa.tile.rows
        left = minimum(task.last - item.value, panel_count - panel)
        band = select(tiles > 1, minimum(maximum(_BAND_BYTES // panel_bytes, 1), left), left)
        # A lone tile prefetches just ahead of itself. Several tiles find this band in the cache
        # after the first, so they share out the next one, and memory never stands idle.
        lead = select(tiles > 1, band * panel_bytes, isa.tile.prefetch_bytes)
        pace = (CACHE_LINE + tiles - 1) // tiles
        for tile in loop(tiles):
            row = row_group.first + tile * isa.tile.rows
            height = minimum(row_group.height - tile * isa.tile.rows, isa.tile.rows)
            inputs = layout.tile(activations, width, row)
            for within in loop(band):
                own, column = first + within * panel_bytes, (panel + within) * lanes
                upcoming = first + lead + (tile * band + within) * panel_bytes // tiles
                own_bias, corner = bias[row_group.matrix] + column, out[row] + column
                arguments = own, upcoming, pace, inputs, width, own_bias, corner, out.stride
                for known_height in specialized(height, isa.tile.rows):
                    out_of_line(partial(_tile, panels, layout, known_height), *arguments)
                with when(residual.base.address > 0):
                    for r in loop(height):
                        total, addend = corner + r * out.stride, residual[row + r] + column
                        total.store(total.load(lanes) + addend.load(lanes))
        item.value += band


def _tile(
    panels: PanelFormat,
    layout: Activations,
    height: int,
    weights: Pointer,
    upcoming: Pointer,
    pace: Value,
    activations: Pointer,
    width: Value,
    bias: Pointer,
    out: Pointer,
    stride: Value,
) -> None:
    """Compute a tile, and prefetch `pace` bytes from `upcoming` for each cache line it reads."""
    # Totals reach `out` only at the end, since its cache lines may be shared with other threads.
    totals = [Variable(bias.load(panels.isa.lanes)) for _ in range(height)]
    per_block = pace * panels.mean_block_bytes // CACHE_LINE
    for block in panels.blocks(weights, width):
        for line in range(ceil_div(panels.mean_block_bytes, CACHE_LINE)):
            (upcoming + block.number * per_block + pace * line).prefetch()
        records = [
            layout.record(activations, height, width, r, block.number) for r in range(height)
        ]
        if isinstance(layout, HalvedActivations):
            assert isinstance(panels, LowBitFormat)
            add_low_bit_block(panels, layout, block, records, totals)
        elif isinstance(layout, Int8Activations):
            assert isinstance(panels, BlockFormat)
            _add_integer_block(panels, layout, block, records, totals)
        else:
            panels.add_products(block, [record.numbers.view(F32) for record in records], totals)
    for row, total in enumerate(totals):
        (out + stride * row).store(total.value)


def _add_integer_block(
    panels: BlockFormat,
    layout: Int8Activations,
    block: BlockLayout,
    records: Sequence[Record],
    totals: Sequence[Variable],
) -> None:
    """Do `total += scale * dot(codes, activations) - minimum * sum(activations)`."""
    isa = panels.isa
    dot_products = _dots_row_by_row if isa.tile.holds_codes else _dots_step_by_step
    sums = dot_products(panels, layout, block, records)
    scales, *minimums = panels.factors(block)
    for record, exact, total in zip(records, sums, totals, strict=True):
        new_total = isa.multiply_add(exact.to(F32), scales * layout.scale(record), total.value)
        if minimums:
            new_total = isa.multiply_add(minimums[0], layout.negated_sum(record), new_total)
        total.value = new_total


def _dots_step_by_step(
    panels: BlockFormat, layout: Int8Activations, block: BlockLayout, records: Sequence[Record]
) -> Iterator[Value]:
    """Give each row a register for its sum, and take a few codes at a time past all the rows."""
    dot = layout.dot
    sums = [Variable(dot.start(_correction(panels, layout, record))) for record in records]
    for step in range(panels.steps) if panels.isa.tile.unrolled else loop(panels.steps):
        for first_input, codes in panels.codes(block, step):
            for record, row_sum in zip(records, sums, strict=True):
                inputs = layout.four_numbers(record, first_input)
                row_sum.value = dot.add(row_sum.value, codes, inputs)
    return (
        dot.finish(row_sum.value, _correction(panels, layout, record))
        for record, row_sum in zip(records, sums, strict=True)
    )


def _dots_row_by_row(
    panels: BlockFormat, layout: Int8Activations, block: BlockLayout, records: Sequence[Record]
) -> Iterator[Value]:
    """Hold a whole block's codes in registers, and take a row, or two, at a time past them."""
    unpacked = dict(each for step in range(panels.steps) for each in panels.codes(block, step))
    codes, dot = [unpacked[first] for first in range(0, panels.block_size, 4)], layout.dot
    if isinstance(dot, NeonMatrixDot) and len(records) >= dot.rows_worth_pairing:
        while len(pair := records[:2]) == 2:
            both = dot.of_two_rows(codes, layout.numbers_of_two(pair[0]))
            for record, exact in zip(pair, both, strict=True):
                yield exact + _correction(panels, layout, record)
            records = records[2:]
    for record in records:
        correction = _correction(panels, layout, record)
        total = dot.start(correction)
        for four_codes, inputs in zip(codes, layout.numbers_by_four(record), strict=True):
            total = dot.add(total, four_codes, inputs)
        yield dot.finish(total, correction)


def _correction(panels: BlockFormat, layout: Int8Activations, record: Record) -> Value:
    return layout.correction(record) if panels.zero_point else constant(0, I32, panels.isa.lanes)


def embed(
    panels: PanelFormat,
    task: Task,
    *,
    weights: Bytes,
    indices: Ints,
    first: Int,
    width: Int,
    out: FloatRows,
) -> None:
    """Embed one row for each item. It reads a lane of a panel, so tied weights need no copy."""
    for row in task.items():
        entry = first + indices[row]
        panel, lane = entry // panels.isa.lanes, entry % panels.isa.lanes
        for block in panels.blocks(weights + panel * panels.panel_bytes(width), width):
            for step in loop(panels.steps):
                for feature, values in panels.weights(block, step):
                    place = block.number * panels.block_size + panels.input_of(lane, feature)
                    out.base[row * out.stride + place] = values[lane]
