"""Reads AWQ's and GPTQ's integers, which are stored with a row for each input or group.

A word of GPTQ's codes holds several inputs of one output. Every other word holds several outputs,
which AWQ shuffles.
"""

import threading
from dataclasses import replace
from functools import lru_cache

import numpy as np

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
from outrider.weights.folders.packed_rows import word_fields
from outrider.weights.folders.quantization_config import ACT_ORDER, DeclaredQuantization
from outrider.weights.tensor import StoredTensor

_WHAT = "a matrix of AWQ in 4 bits, or of GPTQ in 4 or 8"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's outputs.
_READ_LOCK = threading.Lock()


def joined(
    name: str,
    declared: DeclaredQuantization,
    codes: FolderEntry,
    scales: FolderEntry,
    zero_points: FolderEntry,
    group_numbers: FolderEntry | None,
) -> StoredTensor:
    entries = codes, scales, zero_points
    if any(len(entry.shape) != 2 for entry in entries):
        refuse_shapes(_WHAT, *entries)
    (groups, outputs), is_awq = scales.shape, codes.shape[1] != scales.shape[1]
    bits = 32 * zero_points.shape[1] // outputs
    if (
        bits not in ((4,) if is_awq else (4, 8))
        or zero_points.shape != (groups, outputs * bits / 32)
        or (is_awq and codes.shape[1] != zero_points.shape[1])
    ):
        refuse_shapes(_WHAT, *entries)
    per_word = 32 // bits
    inputs = codes.shape[0] if is_awq else codes.shape[0] * per_word
    group = group_shape((outputs, inputs), (outputs, groups), declared.groups)
    if not group or (group_numbers and group_numbers.shape != (inputs,)):
        refuse_shapes(_WHAT, *entries, group_numbers)
    offset = 0 if is_awq else declared.zero_point_offset
    if offset is None:
        raise ModelError(f"{name} looks like GPTQ, but no config says so, or gives its version")

    def of_outputs(words: ByteArray, first: int, count: int) -> ByteArray:
        """Unpack some outputs from words of several, and give each a row."""
        left, skipped = divmod(first, per_word)
        fields = word_fields(words[:, 4 * left : 4 * ceil_div(first + count, per_word)], bits)
        by_word = fields.T.reshape(-1, per_word, len(words))
        ordered = by_word[:, _AWQ_PLACES] if is_awq else by_word
        return ordered.reshape(-1, len(words))[skipped : skipped + count]

    def read_rows(_: int, first: int, count: int) -> FileRows:
        with _READ_LOCK:
            words, factors, zeros = _whole(entries, group_numbers, group.inputs)
        own = slice(first, first + count)
        if is_awq:
            numbers = of_outputs(words, first, count)
        else:
            numbers = word_fields(words.view(np.uint32)[:, own].T.copy().view(np.uint8), bits)
        own_scales = factors.reshape(groups, outputs, -1)[:, own].reshape(groups, -1).copy()
        own_zeros = of_outputs(zeros, first, count) + np.uint8(offset) & np.uint8(2**bits - 1)
        if declared.symmetries == {True} and (own_zeros != 2 ** (bits - 1)).any():
            raise ModelError(
                f"tensor {zero_points.name} is not symmetric, as its config says it is; the config "
                "may give the wrong checkpoint_format, which is gptq or gptq_v2"
            )
        floats = scale_floats(own_scales, scales.dtype).T
        return FileRows(np.ascontiguousarray(numbers), floats, own_zeros)

    def sample() -> bytes:
        rows = (entry.rows(entry.shape[0] // 2, 1, entry.shape[1]) for entry in entries)
        return repr((offset, group)).encode() + b"".join(row.tobytes() for row in rows)

    matrix = GroupedMatrix(
        name=name,
        shape=(outputs, inputs),
        bits=bits,
        group=group.inputs,
        scale_dtype=scales.dtype,
        read_rows=read_rows,
        has_zero_points=True,
    )
    return replace(matrix.tensor(), sample=sample)


# Threads ask for a matrix a few outputs at a time, and each output needs all the stored rows.
@lru_cache(maxsize=2)
def _whole(
    entries: tuple[FolderEntry, ...], group_numbers: FolderEntry | None, group: int
) -> list[ByteArray]:
    if group_numbers:
        numbers = group_numbers.rows(0, 1, *group_numbers.shape).view(np.int32).ravel()
        if (numbers != np.arange(len(numbers)) // group).any():
            raise ModelError(f"tensor {group_numbers.name} shows {ACT_ORDER}")
    return [entry.rows(0, *entry.shape) for entry in entries]
