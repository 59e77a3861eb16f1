"""Reads and writes a self-taught head's folder: `config.json` and `model.safetensors`."""

from pathlib import Path

import safetensors.torch

from outrider.models.heads.self_taught import SelfTaughtConfig
from outrider.training.initial_weights import Weights

_WEIGHTS = "model.safetensors"


def read_weights(folder: Path) -> Weights:
    stored = safetensors.torch.load((folder / _WEIGHTS).read_bytes())
    return {name: each.float() if each.dim() == 2 else each for name, each in stored.items()}


def write_head(folder: Path, config: SelfTaughtConfig, weights: Weights) -> None:
    """Replace both files only once both are written, so that a full disk loses no head."""
    stored = {name: each.half() if each.dim() == 2 else each for name, each in weights.items()}
    contents = {
        _WEIGHTS: safetensors.torch.save({n: w.detach().contiguous() for n, w in stored.items()}),
        "config.json": f"{config.model_dump_json(indent=2)}\n".encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / f"{name}.partial").write_bytes(content)
    for name in contents:
        (folder / f"{name}.partial").replace(folder / name)
