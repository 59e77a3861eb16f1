"""Puts a stored matrix's rows in the order in which the decoder wants its outputs."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray
from outrider.weights.tensor import StoredTensor, in_rows

# For each of the decoder's rows, the stored one.
RowOrder = NDArray[np.intp]


def parts_apart(groups: int, sizes: Sequence[int]) -> RowOrder:
    """Order rows part by part, where each of the stored `groups` has parts of these `sizes`."""
    stored = np.arange(groups * sum(sizes)).reshape(groups, -1)
    parts = np.split(stored, np.cumsum(sizes[:-1]), axis=1)
    return np.concatenate([part.ravel() for part in parts])


def pairs_apart(heads: int, head_size: int, rotated: int) -> RowOrder:
    """Order the heads of a model whose RoPE turns neighbours, among the first `rotated` rows."""
    one_head = np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]
    return np.arange(heads * head_size).reshape(heads, -1)[:, one_head].ravel()


def reordered(tensor: StoredTensor, order: RowOrder) -> StoredTensor:
    """Return a view that copies whole rows, and so changes no weight of any type."""
    size = tensor.row_bytes

    def rows(first: int, height: int) -> ByteArray:
        stored = order[first : first + height]
        runs = np.split(stored, np.flatnonzero(np.diff(stored) != 1) + 1)
        data = b"".join(tensor.read(int(run[0]) * size, len(run) * size) for run in runs)
        return np.frombuffer(data, np.uint8)

    return replace(tensor, read=in_rows(size, rows))


def joined(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Return a view with the rows of all these tensors, which agree in type and width."""
    first = tensors[0]
    starts = [0, *accumulate(tensor.shape[0] * first.row_bytes for tensor in tensors)]

    def read(offset: int, count: int) -> bytes:
        parts, end = [], offset + count
        for number in range(bisect_right(starts, offset) - 1, bisect_left(starts, end)):
            start, stop = max(offset, starts[number]), min(end, starts[number + 1])
            parts.append(tensors[number].read(start - starts[number], stop - start))
        return b"".join(parts)

    return replace(first, shape=(starts[-1] // first.row_bytes, *first.shape[1:]), read=read)
