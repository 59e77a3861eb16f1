"""Reads a matrix of FP8 or int8 with a scale for each block, group or row, or one for all."""

import math

import numpy as np

from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.groups import (
    FileRows,
    GroupedMatrix,
    GroupShape,
    group_shape,
    refuse_shapes,
    scale_floats,
)
from outrider.weights.folders.quantization_config import DeclaredQuantization
from outrider.weights.tensor import StoredTensor

_SIGN = np.uint8(0x80)  # Flipping it makes a signed code count from the middle.


def joined(
    name: str,
    declared: DeclaredQuantization,
    codes: FolderEntry,
    scales: FolderEntry,
    zero_points: FolderEntry | None = None,
) -> StoredTensor:
    """Join the tensors. Even a scale that is named `weight_scale_inv` multiplies."""
    what, is_float = "a matrix of bytes and its scales", codes.dtype != "I8"
    if len(codes.shape) not in (2, 3) or (zero_points and zero_points.shape != scales.shape):
        refuse_shapes(what, codes, scales, zero_points)
    declared.require_zero_points(name, is_float or bool(zero_points))
    *stack, outputs, inputs = codes.shape
    is_shared, grid = math.prod(scales.shape) == 1, _grid(codes.shape, scales.shape)
    shapes = list(declared.groups)
    if stack and outputs % 2 == 0:  # The gate and the up projection can each have one scale.
        shapes.append(GroupShape(outputs // 2, inputs))
    if not (group := group_shape(codes.shape, grid, shapes)):
        refuse_shapes(what, codes, scales)

    def read_rows(matrix: int, first: int, count: int) -> FileRows:
        top, above = divmod(first, group.outputs)
        bands = [(above + row) // group.outputs for row in range(count)]
        place = (0 if is_shared else matrix * grid[0] + top), bands[-1] + 1, grid[1]
        numbers = codes.rows(matrix * outputs + first, count, inputs)
        return FileRows(
            numbers if is_float else numbers ^ _SIGN,
            scale_floats(scales.rows(*place), scales.dtype)[bands],
            zero_points.rows(*place)[bands] ^ _SIGN if zero_points else None,
        )

    return GroupedMatrix(
        name=name,
        shape=codes.shape,
        bits=8,
        group=group.inputs,
        scale_dtype=scales.dtype,
        read_rows=read_rows,
        is_float=is_float,
    ).tensor()


def _grid(shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """Return the rows and columns of one matrix's scales, or nothing if they form no grid."""
    stack = shape[:-2]
    if math.prod(scales) == 1:
        return 1, 1
    match scales[len(stack) :] if scales[: len(stack)] == stack else None:
        case ():
            return 1, 1
        case (rows,) if rows in (1, shape[-2]):
            return rows, 1
        case (rows, columns) | (rows, 1, columns, 1):  # The second is ModelOpt's.
            return rows, columns
    return ()
