"""The matmul, `out = activations @ weights.T + bias + residual`, and the embedding lookup.

A tile keeps one panel's totals for a few rows in registers, and reads each weight once for all of
them. Every tile adds its blocks in the same order, so a row's result is the same in any tile.
"""

from collections.abc import Sequence
from functools import partial

from outrider.backends.cpu.formats import BlockFormat, BlockLayout, PanelFormat
from outrider.backends.cpu.kernels.activations import Activations, Int8Activations, Record
from outrider.backends.cpu.kernels.row_groups import RowGroups
from outrider.jit.emitter import F32, I32
from outrider.jit.flow import Variable, loop, out_of_line, specialized, when
from outrider.jit.kernel import Bytes, FloatRows, Int, Ints, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, minimum, select
from outrider.system.arrays import ceil_div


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
    lanes, tile_rows = panels.isa.lanes, panels.isa.tile.rows
    panel_bytes = panels.panel_bytes(width)
    for item in task.items():
        row_group, panel = RowGroups(rows)[item // panel_count], item % panel_count
        first, column = (
            weights + (row_group.matrix * panel_count + panel) * panel_bytes,
            panel * lanes,
        )
        own_bias = bias[row_group.matrix] + column
        tiles = (row_group.height + (tile_rows - 1)) // tile_rows
        # A lone tile prefetches just ahead of itself. Several tiles find this panel in the cache
        # after the first, so they share out the next one, and memory never stands idle.
        lead = select(tiles > 1, panel_bytes, panels.isa.tile.prefetch_bytes)
        pace = (CACHE_LINE + tiles - 1) // tiles
        for tile in loop(tiles):
            row = row_group.first + tile * tile_rows
            height = minimum(row_group.height - tile * tile_rows, tile_rows)
            upcoming = first + lead + tile * panel_bytes // tiles
            inputs = layout.tile(activations, width, row)
            corner = out[row] + column
            arguments = first, upcoming, pace, inputs, width, own_bias, corner, out.stride
            for known_height in specialized(height, tile_rows):
                out_of_line(partial(_tile, panels, layout, known_height), *arguments)
            with when(residual.base.address > 0):
                for r in loop(height):
                    addend = (residual[row + r] + column).load(lanes)
                    (corner + r * out.stride).store((corner + r * out.stride).load(lanes) + addend)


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
        if isinstance(layout, Int8Activations):
            assert isinstance(panels, BlockFormat)
            _add_integer_block(panels, layout, block, records, totals)
        else:
            _add_float_block(panels, block, records, totals)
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
    isa, dot = panels.isa, layout.dot

    def correction(record: Record) -> Value:
        return layout.correction(record) if panels.zero_point else constant(0, I32, isa.lanes)

    sums = [Variable(dot.start(correction(record))) for record in records]
    for step in range(panels.steps) if isa.tile.unrolled else loop(panels.steps):
        for first_input, codes in panels.codes(block, step):
            for record, row_sum in zip(records, sums, strict=True):
                inputs = layout.four_numbers(record, first_input)
                row_sum.value = dot.add(row_sum.value, codes, inputs)

    scales, *minimums = panels.factors(block)
    for record, row_sum, total in zip(records, sums, totals, strict=True):
        exact = dot.finish(row_sum.value, correction(record)).to(F32)
        new_total = isa.multiply_add(exact, scales * layout.scale(record), total.value)
        if minimums:
            new_total = isa.multiply_add(minimums[0], layout.negated_sum(record), new_total)
        total.value = new_total


def _add_float_block(
    panels: PanelFormat, block: BlockLayout, records: Sequence[Record], totals: Sequence[Variable]
) -> None:
    isa = panels.isa
    sums = [Variable(constant(0, F32, isa.lanes)) for _ in records]
    for step in loop(panels.steps):
        for feature, weights in panels.weights(block, step):
            for record, row_sum in zip(records, sums, strict=True):
                x = record.numbers.view(F32)[feature]
                row_sum.value = isa.multiply_add(weights, x, row_sum.value)
    for row_sum, total in zip(sums, totals, strict=True):
        total.value += row_sum.value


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
