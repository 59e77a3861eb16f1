"""Reads AWQ's and GPTQ's integers, which are stored with a row for each input or group.

A word of GPTQ's codes holds several inputs of one output. Every other word holds several outputs,
which AWQ shuffles.
"""

import threading
from collections.abc import Callable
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
    if not (is_awq or declared.gptq_version):
        raise ModelError(f"{name} looks like GPTQ, but no config says so, or gives its version")

    def of_outputs(words: ByteArray, first: int, count: int) -> ByteArray:
        """Unpack some outputs from words of several, and give each a row."""
        left, skipped = divmod(first, per_word)
        fields = word_fields(words[:, 4 * left : 4 * ceil_div(first + count, per_word)], bits)
        by_word = fields.T.reshape(-1, per_word, len(words))
        ordered = by_word[:, _AWQ_PLACES] if is_awq else by_word
        return ordered.reshape(-1, len(words))[skipped : skipped + count]

    def read_whole() -> list[ByteArray]:
        if group_numbers:
            _require_in_order(group_numbers, group.inputs)
        words, factors, zeros = (entry.rows(0, *entry.shape) for entry in entries)
        if not is_awq:
            zeros = _gptq_zero_points(zero_points.name, zeros, bits, declared)
        return [words, factors, zeros]

    def read_rows(_: int, first: int, count: int) -> FileRows:
        with _READ_LOCK:
            words, factors, zeros = _remembered(read_whole)
        own = slice(first, first + count)
        if is_awq:
            numbers = of_outputs(words, first, count)
        else:
            numbers = word_fields(words.view(np.uint32)[:, own].T.copy().view(np.uint8), bits)
        own_scales = factors.reshape(groups, outputs, -1)[:, own].reshape(groups, -1).copy()
        floats = scale_floats(own_scales, scales.dtype).T
        return FileRows(np.ascontiguousarray(numbers), floats, of_outputs(zeros, first, count))

    def sample() -> bytes:
        rows = (entry.rows(entry.shape[0] // 2, 1, entry.shape[1]) for entry in entries)
        return repr((declared.gptq_version, group)).encode() + b"".join(map(bytes, rows))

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
def _remembered(read: Callable[[], list[ByteArray]]) -> list[ByteArray]:
    return read()


def _require_in_order(group_numbers: FolderEntry, group: int) -> None:
    numbers = group_numbers.rows(0, 1, *group_numbers.shape).view(np.int32).ravel()
    if (numbers != np.arange(len(numbers)) // group).any():
        raise ModelError(f"tensor {group_numbers.name} shows {ACT_ORDER}")


def _gptq_zero_points(
    name: str, stored: ByteArray, bits: int, declared: DeclaredQuantization
) -> ByteArray:
    """Return the words with the true zero points in their fields."""
    words, ones = stored.view(np.uint32), np.uint32(0xFFFFFFFF // (2**bits - 1))
    middles = ones << np.uint32(bits - 1)
    # A symmetric matrix shows its own version, which some configs misstate.
    if (words == middles).all() or (words == middles - ones).all():
        words = np.full_like(words, middles)
    elif declared.symmetries == {True}:
        raise ModelError(f"tensor {name} is not symmetric, as its config says it is")
    elif declared.gptq_version == "v1 by words":
        words = words + ones
    elif declared.gptq_version == "v1":  # Without their top bits, the fields cannot carry.
        words = ((words & ~middles) + ones) ^ (words & middles)
    return words.view(np.uint8)
