"""A tensor as the files of a Hugging Face folder describe it, before its type is checked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

_MAX_DIMENSIONS = 8


class FolderEntry(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[int, int], bytes]


def are_sizes(values: object) -> TypeGuard[Sequence[int]]:
    """Check that a shape, strides or offsets from a file are safe to do arithmetic with."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= _MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 56 for value in values)
    )
