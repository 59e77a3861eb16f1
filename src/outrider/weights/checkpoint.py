"""A model as its files describe it, whether they are on disk or still on the hub."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from outrider.api.config import Quantization
from outrider.system.disk_cache import CacheOrigin
from outrider.weights.ollama.store import OllamaModel
from outrider.weights.tensor import StoredTensor

# A digest samples at most this much of a row, since a row of stacked experts is a whole matrix.
_MAX_SAMPLE_BYTES = 128 << 10


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str  # What the user called the model.
    path: Path  # The folder, or the first GGUF file. Before a download, where that will be.
    weight_files: tuple[Path, ...]
    file_names: Collection[str] = ()  # All that a folder holds, downloaded or not.
    config: Mapping[str, Any]  # The fields of a folder's config.json.
    tensors: Mapping[str, StoredTensor]
    gguf_metadata: Mapping[str, Any] = field(default_factory=dict)  # It includes the tokenizer.
    default_quantization: Quantization | None = None  # None keeps the stored types, if it can.
    is_from_the_hub: bool = False
    ollama: OllamaModel | None = None  # Its other layers, if it is one of Ollama's.
    missing_bytes: int = 0  # What is still to be downloaded. Until then, each read is a request.
    fetch: Callable[[], "Checkpoint"] | None = None  # `locate.download` calls it.

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_metadata)

    @property
    def origin(self) -> CacheOrigin:
        place = str(self.path.resolve())
        return CacheOrigin(self.name if self.is_from_the_hub or self.ollama else place, place)

    @cached_property
    def content_digest(self) -> str:
        """A quick hash that tells models apart, of every vector and three rows of each matrix."""
        digest = xxhash.xxh3_64()
        for _, tensor in sorted(self.tensors.items()):
            count = tensor.shape[0]
            if tensor.sample:
                digest.update(tensor.sample())
            elif len(tensor.shape) == 1:
                digest.update(tensor.read(0, count * tensor.row_bytes))
            else:
                sample = min(tensor.row_bytes, _MAX_SAMPLE_BYTES)
                for row in (0, count // 2, count - 1):
                    digest.update(tensor.read(row * tensor.row_bytes, sample))
        return digest.hexdigest()

    def stamp(self) -> str:
        """Describe the files for a cache key, by their sizes, times and `content_digest`.

        Fine-tunes have equal sizes, and container images fix times or keep only whole seconds.
        The config counts too, since it decides how some families rearrange their rows.
        """
        files = [(s.st_size, int(s.st_mtime)) for s in map(Path.stat, self.weight_files)]
        return repr((files, self.content_digest, self.config))
