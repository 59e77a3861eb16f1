"""A model as its files describe it, whether they are on disk or still on the hub."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from outrider.api.config import Quantization
from outrider.weights.tensor import StoredTensor

# A row of stacked experts is a whole matrix.
_MAX_SAMPLE_BYTES = 128 << 10


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """
    Attributes:
        name: What the user called the model.
        path: The folder, or the (first) GGUF file; before a download, where that will be.
        file_names: All that a folder holds, downloaded or not.
        config: The fields of a folder's `config.json`.
        gguf_metadata: All of a GGUF file's metadata, which holds its tokenizer.
        default_quantization: None runs each tensor as near to its stored type as we can.
        missing_bytes: What is still to be downloaded. Until then, each read is a request.
        fetch: Downloads it, for `locate.download`.
    """

    name: str
    path: Path
    weight_files: tuple[Path, ...]
    file_names: Collection[str] = ()
    config: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    gguf_metadata: Mapping[str, Any] = field(default_factory=dict)
    default_quantization: Quantization | None = None
    is_from_the_hub: bool = False
    missing_bytes: int = 0
    fetch: Callable[[], "Checkpoint"] | None = None

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_metadata)

    @cached_property
    def content_digest(self) -> str:
        """Of every vector and a few rows of every matrix, which is quick and tells models apart."""
        digest = xxhash.xxh3_64()
        for _, tensor in sorted(self.tensors.items()):
            count = tensor.shape[0]
            if len(tensor.shape) == 1:
                digest.update(tensor.read(0, count * tensor.row_bytes))
            else:
                sample = min(tensor.row_bytes, _MAX_SAMPLE_BYTES)
                for row in (0, count // 2, count - 1):
                    digest.update(tensor.read(row * tensor.row_bytes, sample))
        return digest.hexdigest()

    def stamp(self) -> str:
        """Sizes and times are not enough: fine-tunes are of one size, and images may fix times.

        Times are in whole seconds, which is all that an image's layers keep.
        """
        statuses = [file.stat() for file in self.weight_files]
        return repr(([(s.st_size, int(s.st_mtime)) for s in statuses], self.content_digest))
