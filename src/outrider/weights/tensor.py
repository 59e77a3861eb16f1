"""A tensor in a file, and views of it that rearrange its bytes as they are read."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from outrider.api.errors import ModelError
from outrider.system.arrays import ByteArray, FloatArray, ceil_div, round_up
from outrider.weights.quantization import decode
from outrider.weights.scaled_blocks import SCALED_SCHEMES, transpose_fp8
from outrider.weights.types import WeightType

# These tensors hold integers: a head's reduced vocabulary, and the tokens of its clusters.
TOKEN_MAP, TOKEN_ORDER = "d2t", "masked_embedding.token_ordering"
# So do these, with which Qwen hashes its n-grams.
HASH_CONSTANTS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
INTEGER_TYPES = {WeightType.I64: "<i8", WeightType.I32: "<i4"}

_TRANSPOSE_LOCK = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """A tensor that is read a few rows at a time. Each number of a vector counts as a row."""

    name: str
    type: WeightType
    shape: tuple[int, ...]
    read: Callable[[int, int], bytes]  # It takes an offset within the tensor, and a count.
    # If set, each head's rows i and i + size / 2 are stored as neighbours, as GGUF stores Llama's
    # queries and keys. `rows` undoes that.
    interleaved_head_size: int = 0
    # Reads a little that tells this tensor from others, where a few rows would take reading all.
    sample: Callable[[], bytes] | None = None

    @property
    def row_bytes(self) -> int:
        headers = math.prod(self.shape[1:-1]) * self.type.header_bytes
        return headers + self.type.bytes_of(math.prod(self.shape[1:]))

    def rows(self, first: int, last: int) -> ByteArray:
        head = self.interleaved_head_size or 1
        start, stop = first - first % head, round_up(last, head)
        data = self.read(start * self.row_bytes, (stop - start) * self.row_bytes)
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.row_bytes)
        if self.interleaved_head_size:
            rows = rows.reshape(-1, head // 2, 2, self.row_bytes).swapaxes(1, 2).reshape(rows.shape)
        return rows[first - start : last - start]

    def part(self, first: int, shape: tuple[int, ...]) -> "StoredTensor":
        """Return a view of the rows from `first` on, counted straight through stacked matrices."""
        part = replace(self, shape=shape)
        start = first * part.row_bytes
        return replace(part, read=lambda offset, count: self.read(start + offset, count))

    def transposed(self) -> "StoredTensor":
        """Return a view that transposes a matrix of floats or FP8, or each matrix in a stack."""
        *stack, height, width = self.shape
        is_fp8 = self.type in SCALED_SCHEMES and SCALED_SCHEMES[self.type].is_float
        if (self.type.block_size > 1 and not is_fp8) or height % self.type.block_size:
            self.refuse_to_transpose()

        def read(matrix: int, offset: int, count: int) -> bytes:
            with _TRANSPOSE_LOCK:
                return _columns(self, matrix)[offset : offset + count]

        size = self.type.bytes_of(height * width)
        return replace(self, shape=(*stack, width, height), read=in_pieces(size, read))

    def even_rows_first(self) -> "StoredTensor":
        """Return a view with the even rows before the odd ones, in each matrix if it is a stack."""
        one = replace(self, shape=self.shape[-2:])
        height, row_bytes = one.shape[0], one.row_bytes

        def read(half: int, offset: int, count: int) -> bytes:
            (matrix, odd), (first, skipped) = divmod(half, 2), divmod(offset, row_bytes)
            pairs = ceil_div(skipped + count, row_bytes)
            data = self.read((matrix * height + 2 * first) * row_bytes, 2 * pairs * row_bytes)
            rows = np.frombuffer(data, np.uint8).reshape(pairs, 2, row_bytes)[:, odd]
            return rows.tobytes()[skipped : skipped + count]

        return replace(self, read=in_pieces(height // 2 * row_bytes, read))

    def mapped(self, function: Callable[[FloatArray], FloatArray]) -> "StoredTensor":
        """Return a view with a function applied, in float32 so that its result is not rounded."""
        return computed(self.name, self.shape, lambda: function(self.floats()))

    def floats(self) -> FloatArray:
        rows = self.rows(0, self.shape[0]).reshape(self.shape[0] * math.prod(self.shape[1:-1]), -1)
        values = decode(rows, self.type).reshape(self.shape)
        self.require_finite(values)
        return values

    def token_ids(self, model: str, vocab_size: int, as_offsets: bool = False) -> NDArray[np.int64]:
        """Read and check a vector of tokens. With `as_offsets`, entry i holds its token less i."""
        if self.type not in INTEGER_TYPES:
            raise ModelError(f"{model}: {self.name} must hold integers, not {self.type.name}")
        ids = self.rows(0, self.shape[0]).view(INTEGER_TYPES[self.type]).ravel().astype(np.int64)
        if as_offsets:
            ids += np.arange(len(ids))
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise ModelError(
                f"{model}: {self.name} names the token {outside[0]}, "
                f"outside the vocabulary of {vocab_size}"
            )
        return ids

    def require_finite(self, values: NDArray[Any]) -> None:
        if not np.isfinite(values).all():
            self.refuse_its_numbers()

    def refuse_its_numbers(self) -> NoReturn:
        raise ModelError(f"tensor {self.name} holds NaN, infinity or too large a number")

    def refuse_to_transpose(self) -> NoReturn:
        raise ModelError(
            f"tensor {self.name} is stored transposed, so it must be unquantized, "
            "or FP8 in whole, square blocks"
        )

    def require_shape(self, model: str, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise ModelError(
                f"{model}: tensor {self.name} has shape {list(self.shape)}, "
                f"but the config calls for {list(shape)}"
            )


def computed(name: str, shape: tuple[int, ...], values: Callable[[], FloatArray]) -> StoredTensor:
    """Return a tensor that no file holds. Its `values` are made when read, and broadcast."""

    def read(offset: int, count: int) -> bytes:
        with np.errstate(over="ignore"):  # infinity is refused by whoever reads it
            return np.broadcast_to(values(), shape).tobytes()[offset : offset + count]

    return StoredTensor(name=name, type=WeightType.F32, shape=shape, read=read)


def in_pieces(size: int, read: Callable[[int, int, int], bytes]) -> Callable[[int, int], bytes]:
    """Make a reader of a whole tensor from one that reads within a numbered piece of `size`."""

    def read_across(offset: int, count: int) -> bytes:
        parts, end = [], offset + count
        for piece in range(offset // size, ceil_div(end, size)):
            start, stop = max(offset - piece * size, 0), min(end - piece * size, size)
            parts.append(read(piece, start, stop - start))
        return b"".join(parts)

    return read_across


def in_rows(row_bytes: int, read: Callable[[int, int], ByteArray]) -> Callable[[int, int], bytes]:
    """Make a reader of any bytes from one that takes a first row and a count of rows."""

    def read_bytes(offset: int, count: int) -> bytes:
        first, skipped = divmod(offset, row_bytes)
        rows = read(first, ceil_div(skipped + count, row_bytes))
        return rows.ravel()[skipped : skipped + count].tobytes()

    return read_bytes


# Threads ask for a transposed matrix piece by piece, and each piece needs all the stored rows.
@lru_cache(maxsize=2)
def _columns(stack: StoredTensor, number: int) -> bytes:
    matrix = stack.part(number * stack.shape[-2], stack.shape[-2:])
    rows = matrix.rows(0, matrix.shape[0])
    if matrix.type.block_size == 1:
        return rows.view(f"u{matrix.type.block_bytes}").T.tobytes()
    if (columns := transpose_fp8(rows, matrix.type)) is None:
        stack.refuse_to_transpose()
    return columns.tobytes()
