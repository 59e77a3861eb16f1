"""A tensor in a file."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from outrider.core.arrays import ByteArray, FloatArray, round_up
from outrider.core.errors import ModelError
from outrider.weights.quantization import decode

# The one tensor that may hold integers: which tokens a head's reduced vocabulary stands for.
TOKEN_MAP = "d2t"
INTEGER_TYPES = {GGMLQuantizationType.I64: "<i8", GGMLQuantizationType.I32: "<i4"}

_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """A tensor that is read a few rows at a time. Each number of a vector counts as a row.

    Attributes:
        read: Gives `count` bytes from an `offset` within the tensor.
        interleaved_head_size: If set, each head's rows i and i + size / 2 are stored as
            neighbours, as GGUF stores Llama's queries and keys. `rows` undoes that.
    """

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    read: Callable[[int, int], bytes]
    interleaved_head_size: int = 0

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape[1:]) // block_size * block_bytes

    def rows(self, first: int, last: int) -> ByteArray:
        head = self.interleaved_head_size or 1
        start, stop = first - first % head, round_up(last, head)
        data = self.read(start * self.row_bytes, (stop - start) * self.row_bytes)
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.row_bytes)
        if self.interleaved_head_size:
            rows = rows.reshape(-1, head // 2, 2, self.row_bytes).swapaxes(1, 2).reshape(rows.shape)
        return rows[first - start : last - start]

    def part(self, first: int, shape: tuple[int, ...]) -> "StoredTensor":
        """The rows from `first` on. Those of stacked matrices are counted straight through."""
        part = replace(self, shape=shape)
        start = first * part.row_bytes
        return replace(part, read=lambda offset, count: self.read(start + offset, count))

    def transposed(self) -> "StoredTensor":
        """Of a matrix of floats."""

        def read(offset: int, count: int) -> bytes:
            with _ONE_AT_A_TIME:
                return _columns(self)[offset : offset + count]

        return replace(self, shape=self.shape[::-1], read=read)

    def floats(self) -> FloatArray:
        values = decode(self.rows(0, self.shape[0]), self.type).reshape(self.shape)
        self.require_finite(values)
        return values

    def require_finite(self, values: np.typing.NDArray[Any]) -> None:
        if not np.isfinite(values).all():
            raise ModelError(f"tensor {self.name} holds NaN, infinity or too large a number")


# Threads ask for a matrix piece by piece, and each piece needs all its rows.
@lru_cache(maxsize=2)
def _columns(matrix: StoredTensor) -> bytes:
    numbers = matrix.rows(0, matrix.shape[0]).view(f"u{GGML_QUANT_SIZES[matrix.type][1]}")
    return numbers.T.tobytes()
