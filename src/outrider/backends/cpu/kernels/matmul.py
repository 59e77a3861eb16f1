"""`out = activations @ weights.T + bias + residual`, and rows of an embedding table.

A tile keeps one panel's totals for a few rows in registers, and reads each weight once for all of
them. Every tile adds its blocks in the same order, so a row's result is the same in any tile.
"""

from collections.abc import Sequence
from functools import partial

from outrider.backends.cpu.formats import BlockFormat, PanelFormat
from outrider.backends.cpu.kernels.activations import Activations, Int8Activations, Record
from outrider.core.arrays import ceil_div
from outrider.jit.emitter import F32, I8
from outrider.jit.flow import InMemory, Variable, loop, out_of_line, specialized, when
from outrider.jit.kernel import Bytes, Floats, Int, Ints, Task
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, maximum, minimum, select
from outrider.weights.quantization import BLOCK


def matmul(
    panels: PanelFormat,
    layout: Activations,
    task: Task,
    *,
    weights: Bytes,
    bias: Floats,
    activations: Bytes,
    rows: Ints,
    blocks: Int,
    residual: Floats,
    residual_stride: Int,
    out: Floats,
    stride: Int,
) -> None:
    """An item is a panel. There may be no rows, and `residual` may be null."""
    lanes, tile_rows = panels.isa.lanes, panels.isa.tile.rows
    panel_bytes = blocks * panels.block_bytes
    tiles = (rows[0] + (tile_rows - 1)) // tile_rows
    # A lone tile prefetches just ahead of itself. Several tiles find this panel in the cache
    # after the first, so they share out the next one, and memory never stands idle.
    lead = select(tiles > 1, panel_bytes, panels.isa.tile.prefetch_bytes)
    pace = (CACHE_LINE + tiles - 1) // maximum(tiles, 1)

    for panel in task.items():
        first, column = weights + panel * panel_bytes, panel * lanes
        for tile in loop(tiles):
            row = tile * tile_rows
            height = minimum(rows[0] - row, tile_rows)
            upcoming = first + lead + tile * panel_bytes // tiles
            inputs = layout.tile(activations, blocks, row)
            corner = out + row * stride + column
            arguments = first, upcoming, pace, inputs, blocks, bias + column, corner, stride
            for known_height in specialized(height, tile_rows):
                out_of_line(partial(_tile, panels, layout, known_height), *arguments)
            with when(residual.address > 0):
                for r in loop(height):
                    addend = (residual + (row + r) * residual_stride + column).load(lanes)
                    (corner + r * stride).store((corner + r * stride).load(lanes) + addend)


def _tile(
    panels: PanelFormat,
    layout: Activations,
    height: int,
    weights: Pointer,
    upcoming: Pointer,
    pace: Value,
    activations: Pointer,
    blocks: Value,
    bias: Pointer,
    out: Pointer,
    stride: Value,
) -> None:
    """For each cache line that it reads, it prefetches `pace` bytes more from `upcoming`."""
    first, unrolled = bias.load(panels.isa.lanes), panels.isa.tile.unrolled
    totals = [
        InMemory(out + stride * row, first) if unrolled else Variable(first)
        for row in range(height)
    ]
    for index in loop(blocks):
        ahead = upcoming + index * (pace * panels.block_bytes // CACHE_LINE)
        for line in range(ceil_div(panels.block_bytes, CACHE_LINE)):
            (ahead + pace * line).prefetch()
        block = weights + index * panels.block_bytes
        records = [
            layout.record_in(activations, height, blocks, row, index) for row in range(height)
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
    block: Pointer,
    records: Sequence[Record],
    totals: Sequence[Variable],
) -> None:
    """`total += weight scale * activation scale * dot(codes, activations)`."""
    dot = layout.dot
    sums = [Variable(dot.start(layout.correction(record))) for record in records]
    for group in range(panels.groups) if panels.isa.tile.unrolled else loop(panels.groups):
        for first_input, codes in panels.codes(block, group):
            for record, row_sum in zip(records, sums, strict=True):
                inputs = layout.four_numbers(record, first_input)
                row_sum.value = dot.add(row_sum.value, codes.view(I8), inputs.view(I8))

    weight_scales = panels.scales(block)
    for record, row_sum, total in zip(records, sums, totals, strict=True):
        exact = dot.finish(row_sum.value, layout.correction(record)).to(F32)
        scales = weight_scales * layout.scale(record)
        total.value = panels.isa.multiply_add(exact, scales, total.value)


def _add_float_block(
    panels: PanelFormat, block: Pointer, records: Sequence[Record], totals: Sequence[Variable]
) -> None:
    isa = panels.isa
    sums = [Variable(constant(0, F32, isa.lanes)) for _ in records]
    for group in loop(panels.groups):
        for feature, weights in panels.weights(block, group):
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
    tokens: Ints,
    blocks: Int,
    out: Floats,
    stride: Int,
) -> None:
    """An item is a row. A token is one lane of a panel, so a tied head needs no second copy."""
    for row in task.items():
        panel, lane = tokens[row] // panels.isa.lanes, tokens[row] % panels.isa.lanes
        for index in loop(blocks):
            block = weights + (panel * blocks + index) * panels.block_bytes
            for group in loop(panels.groups):
                for feature, values in panels.weights(block, group):
                    place = index * BLOCK + panels.input_of(lane, feature)
                    out[row * stride + place] = values[lane]
