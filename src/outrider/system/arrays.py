"""Defines array types, and memory that is allocated only when it is first written."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
ByteArray = NDArray[np.uint8]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def reserve(size: int) -> mmap.mmap:
    """Map zeroed, page-aligned memory that becomes resident as it is written."""
    return mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)


def lazy_floats(*shape: int) -> FloatArray:
    count = int(np.prod(shape))
    return np.frombuffer(reserve(4 * count), np.float32, count).reshape(shape)


def advise(memory: mmap.mmap, advice: str, start: int = 0, stop: int | None = None) -> None:
    """Give `madvise` a hint, where the system knows it."""
    stop = len(memory) if stop is None else stop
    if hasattr(mmap, advice) and start < stop:
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, advice), start, stop - start)
