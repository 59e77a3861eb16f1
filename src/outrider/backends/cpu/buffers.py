"""Scratch memory of a recorded pass. Buffers whose lives do not overlap share it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outrider.core.arrays import FloatArray, lazy_floats


@dataclass(frozen=True, eq=False)
class Buffer:
    """`stride` floats for each row.

    Only buffers of one `role` share memory. They are written in the same places, so padding that
    starts as zero stays zero.
    """

    role: str
    stride: int


def assign_memory(uses: Sequence[Iterable[Buffer]], rows: int) -> dict[Buffer, FloatArray]:
    """Memory for each buffer, given the buffers that each call in turn touches."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    spare: defaultdict[tuple[str, int], list[FloatArray]] = defaultdict(list)
    memory: dict[Buffer, FloatArray] = {}
    for index, buffers in enumerate(uses):
        touched = dict.fromkeys(buffers)
        for buffer in touched:
            if buffer not in memory:
                reusable = spare[buffer.role, buffer.stride]
                memory[buffer] = reusable.pop() if reusable else lazy_floats(rows, buffer.stride)
        for buffer in touched:
            if last_use[buffer] == index:
                spare[buffer.role, buffer.stride].append(memory[buffer])
    return memory
