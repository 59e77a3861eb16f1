"""A tensor as the files of a Hugging Face folder describe it, before its type is checked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from outrider.system.arrays import ByteArray

ITEM_BYTES = {"I64": 8, "I32": 4, "F32": 4, "F16": 2, "BF16": 2}
ITEM_BYTES |= dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), 1)
_MAX_DIMENSIONS = 8


class FolderEntry(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[int, int], bytes]

    def rows(self, first: int, count: int, width: int) -> ByteArray:
        """Read the bytes of some rows of `width` items, whatever the tensor's own shape is."""
        size = width * ITEM_BYTES[self.dtype]
        return np.frombuffer(self.read(first * size, count * size), np.uint8).reshape(count, size)


def are_sizes(values: object) -> TypeGuard[Sequence[int]]:
    """Check that a shape, strides or offsets from a file are safe to do arithmetic with."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= _MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 56 for value in values)
    )
