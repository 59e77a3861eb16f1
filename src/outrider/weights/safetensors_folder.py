"""A Hugging Face folder: `config.json` beside one safetensors file or several shards."""

import json
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError, safe_open

from outrider.core.errors import ModelError, first_line
from outrider.core.files import read_model_json
from outrider.weights.checkpoint import Checkpoint, file_reader
from outrider.weights.tensor import StoredTensor

INDEX = "model.safetensors.index.json"
_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}
_MAX_HEADER_BYTES = 100_000_000
# Older checkpoints saved this table, which follows from the config.
_DERIVED_SUFFIX = "rotary_emb.inv_freq"


def open_folder(name: str, folder: Path, config: dict[str, Any]) -> Checkpoint:
    files = weight_files(folder)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for tensor in _read_header(file):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(f"{folder} holds the tensor {tensor.name} in two files")
    return Checkpoint(
        name=name,
        path=folder,
        weight_files=files,
        config=config,
        tensors=tensors,
        default_quantization="q8_0",
    )


def weight_files(folder: Path) -> tuple[Path, ...]:
    if (folder / "model.safetensors").is_file():
        return (folder / "model.safetensors",)
    if not (folder / INDEX).is_file():
        raise ModelError(
            f"{folder} has neither model.safetensors nor {INDEX}; "
            "weights must be in safetensors or GGUF format"
        )
    shards = shard_names(folder / INDEX)
    for shard in shards:
        if not (folder / shard).is_file():
            raise ModelError(f"{folder} lacks the shard {shard}, which {INDEX} lists")
    return tuple(folder / shard for shard in shards)


def shard_names(index: Path) -> list[str]:
    shards = read_model_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in shards.values()
    ):
        raise ModelError(f"{index} needs a weight_map from tensors to files in the same folder")
    return sorted(set(shards.values()))


def _read_header(path: Path) -> list[StoredTensor]:
    """The library checks the file, but gives NumPy neither offsets nor bfloat16."""
    try:
        with safe_open(path, framework="numpy"):
            header, data_start = _parse_header(path)
    except SafetensorError as error:
        raise ModelError(_diagnose(path, error)) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {first_line(error)}") from None
    tensors = []
    for name, entry in header.items():
        if name.endswith(_DERIVED_SUFFIX):
            continue
        if entry["dtype"] not in _TYPES:
            raise ModelError(
                f"{path}: tensor {name} has type {entry['dtype']}; supported are F32, F16 and BF16"
            )
        read = file_reader(path, data_start + entry["data_offsets"][0])
        shape = tuple(entry["shape"])
        tensors.append(StoredTensor(name=name, type=_TYPES[entry["dtype"]], shape=shape, read=read))
    return tensors


def _parse_header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = dict(json.loads(file.read(min(length, _MAX_HEADER_BYTES))))
    header.pop("__metadata__", None)
    return header, 8 + length


def _diagnose(path: Path, error: SafetensorError) -> str:
    size = path.stat().st_size
    try:
        header, data_start = _parse_header(path)
        needed = data_start + max(entry["data_offsets"][1] for entry in header.values())
    except (ValueError, TypeError, LookupError, RecursionError):
        needed = 0
    if needed > size:
        return f"{path} is truncated: it has {size:,} of {needed:,} bytes; download it again"
    return f"{path} is truncated, damaged or not a safetensors file ({first_line(error)})"
