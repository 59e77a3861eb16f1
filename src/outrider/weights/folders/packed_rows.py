"""Reads compressed-tensors' "pack-quantized" integers, whose words run along each row."""

from outrider.api.errors import ModelError
from outrider.system.arrays import ByteArray, ceil_div
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.groups import (
    FileRows,
    GroupedMatrix,
    group_shape,
    refuse_shapes,
    scale_floats,
)
from outrider.weights.folders.quantization_config import DeclaredQuantization
from outrider.weights.scaled_blocks import split_nibbles
from outrider.weights.tensor import StoredTensor

_WHAT = "a packed matrix of 4 or 8 bits and its scales"


def joined(
    name: str,
    declared: DeclaredQuantization,
    codes: FolderEntry,
    scales: FolderEntry,
    stated_shape: FolderEntry,
    zero_points: FolderEntry | None,
) -> StoredTensor:
    """Join the tensors. A word of zero points holds those of several rows, for one group."""
    if len(codes.shape) not in (2, 3) or scales.shape[:-1] != codes.shape[:-1]:
        refuse_shapes(_WHAT, codes, scales)
    declared.require_zero_points(name, bool(zero_points))
    *stack, outputs, words = codes.shape
    bits, groups = _bits(declared, codes, stated_shape), scales.shape[-1]
    per_word, shape = 32 // bits, (*stack, outputs, words * 32 // bits)
    group = group_shape(shape, (outputs, groups), declared.groups)
    bands = ceil_div(outputs, per_word)
    if not group or (zero_points and zero_points.shape != (*stack, bands, groups)):
        refuse_shapes(_WHAT, codes, scales, zero_points)

    def read_zero_points(entry: FolderEntry, matrix: int, first: int, count: int) -> ByteArray:
        top, above = divmod(first, per_word)
        packed = entry.rows(matrix * bands + top, ceil_div(above + count, per_word), groups)
        by_word = word_fields(packed, bits).reshape(-1, groups, per_word)
        return by_word.swapaxes(1, 2).reshape(-1, groups)[above : above + count]

    def read_rows(matrix: int, first: int, count: int) -> FileRows:
        row = matrix * outputs + first
        return FileRows(
            word_fields(codes.rows(row, count, words), bits),
            scale_floats(scales.rows(row, count, groups), scales.dtype),
            read_zero_points(zero_points, matrix, first, count) if zero_points else None,
        )

    return GroupedMatrix(
        name=name,
        shape=shape,
        bits=bits,
        group=group.inputs,
        scale_dtype=scales.dtype,
        read_rows=read_rows,
        has_zero_points=bool(zero_points),
    ).tensor()


def word_fields(words: ByteArray, bits: int) -> ByteArray:
    """Give each field of 4 or 8 bits a byte, starting from the low end of each word."""
    return split_nibbles(words) if bits == 4 else words


def _bits(declared: DeclaredQuantization, codes: FolderEntry, stated_shape: FolderEntry) -> int:
    """Find a code's width. The config's is trusted if it can be, as on the hub reads are slow."""
    if len(declared.packed_bits) == 1:
        return min(declared.packed_bits)
    if stated_shape.shape == (len(codes.shape),):
        inputs = int.from_bytes(stated_shape.rows(len(codes.shape) - 1, 1, 1).tobytes(), "little")
        for bits in 4, 8:
            if inputs * bits == 32 * codes.shape[-1]:
                return bits
    raise ModelError(f"{stated_shape.name} does not give {codes.name} codes of 4 or 8 bits")
