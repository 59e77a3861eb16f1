"""A model on disk, described in Hugging Face's names whatever file it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from outrider.core.config import Quantization
from outrider.core.errors import ModelError
from outrider.weights.tensor import StoredTensor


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
