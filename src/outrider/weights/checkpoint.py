"""A model on disk, described in Hugging Face's names whatever file it came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from outrider.core.arrays import ByteArray, FloatArray, round_up
from outrider.core.config import Quantization
from outrider.core.errors import ModelError
from outrider.weights.quantization import decode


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

    def floats(self) -> FloatArray:
        values = decode(self.rows(0, self.shape[0]), self.type).reshape(self.shape)
        self.require_finite(values)
        return values

    def require_finite(self, values: np.typing.NDArray[Any]) -> None:
        if not np.isfinite(values).all():
            raise ModelError(f"tensor {self.name} holds NaN, infinity or too large a number")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """
    Attributes:
        name: What the user called the model.
        path: The folder, or the GGUF file.
        config: The fields of a `config.json`.
        gguf_metadata: All of a GGUF file's metadata, which holds its tokenizer.
        default_quantization: None runs each tensor as near to its stored type as we can.
    """

    name: str
    path: Path
    weight_files: tuple[Path, ...]
    config: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    gguf_metadata: Mapping[str, Any] = field(default_factory=dict)
    default_quantization: Quantization | None = None

    @cached_property
    def content_digest(self) -> str:
        """Of every vector and a few rows of every matrix, which is quick and tells models apart."""
        digest = xxhash.xxh3_64()
        for _, tensor in sorted(self.tensors.items()):
            count = tensor.shape[0]
            if len(tensor.shape) == 1:
                digest.update(tensor.read(0, count * tensor.row_bytes))
            else:
                for row in (0, count // 2, count - 1):
                    digest.update(tensor.read(row * tensor.row_bytes, tensor.row_bytes))
        return digest.hexdigest()

    def stamp(self) -> str:
        """Sizes and times are not enough: fine-tunes are of one size, and images may fix times."""
        statuses = [file.stat() for file in self.weight_files]
        return repr(([(s.st_size, s.st_mtime_ns) for s in statuses], self.content_digest))

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse tensors that are missing, misshapen or left over."""
        for name, shape in shapes.items():
            if name not in self.tensors:
                raise ModelError(f"{self.name} lacks the tensor {name}, which its config calls for")
            tensor = self.tensors[name]
            if tensor.shape != shape:
                raise ModelError(
                    f"{self.name}: tensor {tensor.name} has shape {list(tensor.shape)}, "
                    f"but the config calls for {list(shape)}"
                )
        for name, tensor in self.tensors.items():
            if name not in shapes:
                raise ModelError(
                    f"{self.name} holds the tensor {tensor.name}, for which its config has no place"
                )


def file_reader(path: Path, start: int) -> Callable[[int, int], bytes]:
    """Plain reads, because a mapping would keep the whole source resident while it is packed."""

    def read(offset: int, count: int) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(start + offset)
                data = file.read(count)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        if len(data) != count:
            raise ModelError(f"{path} became shorter while it was being read")
        return data

    return read
