"""A model that a server offers, and what it can tell of one without loading it."""

import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from outrider.api.config import Config
from outrider.backends.interface import ModelPlan
from outrider.models.pooling.task import ModelTask


@dataclass(frozen=True)
class Offer:
    """Holds a model's settings, and the size, time and digest of its files if they are known."""

    config: Config
    size: int = 0
    modified: float = field(default_factory=time.time)
    digest: str = ""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def own_names(self) -> list[str]:
        return [*dict.fromkeys(self.config.served_model_names)] or [self.config.model]

    @property
    def names(self) -> list[str]:
        """List all that a request can call it, its adapters' names included."""
        return [*self.own_names, *(each.name for each in self.config.adapters if each.name)]

    def adapter_called(self, name: str | None) -> str | None:
        return None if name in self.own_names or name not in self.names else name

    @property
    def hex_digest(self) -> str:
        return hashlib.sha256(ascii(self.digest or self.config.model).encode()).hexdigest()


class Files(NamedTuple):
    """Describes a model's files. A cluster's ingress has none, and leaves these blank."""

    format: str = ""
    family: str = ""
    quantization: str = ""
    parameters: int = 0
    size: int = 0
    stamps: tuple[tuple[Path, object], ...] = ()

    @property
    def were_replaced(self) -> bool:
        """Tell whether a file has new contents. One that is only gone does not count."""
        return any(_stamp(path) not in (stamp, None) for path, stamp in self.stamps)

    @classmethod
    def of(cls, plan: ModelPlan) -> "Files":
        checkpoint, tensors = plan.checkpoint, plan.checkpoint.tensors.values()
        stated: Mapping[str, object] = checkpoint.gguf_metadata or checkpoint.config
        paths = [checkpoint.ollama.manifest] if checkpoint.ollama else checkpoint.weight_files
        return cls(
            stamps=tuple((path, _stamp(path)) for path in paths),
            format="gguf" if checkpoint.is_gguf else "safetensors",
            family=str(stated.get("general.architecture") or stated.get("model_type") or ""),
            quantization=plan.weights.types[0].name,
            parameters=sum(math.prod(tensor.shape) for tensor in tensors),
            size=sum(tensor.shape[0] * tensor.row_bytes for tensor in tensors),
        )


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, kw_only=True)
class Description:
    """Says what a model does. `memory` is the most bytes that it takes while it is loaded."""

    task: ModelTask
    context: int
    files: Files = Files()  # noqa: RUF009 (it is immutable)
    memory: int = 0
    on_gpu: bool = False
    chat_template: str | None = None
    system_prompt: str | None = None
    defaults: Mapping[str, object] = field(default_factory=dict)
