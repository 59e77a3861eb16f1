"""A GGUF file as a checkpoint."""

from pathlib import Path

from outrider.core.errors import ModelError
from outrider.weights.checkpoint import Checkpoint, file_reader
from outrider.weights.gguf_header import read_header
from outrider.weights.gguf_names import translate
from outrider.weights.quantization import FLOAT_TYPES, can_decode
from outrider.weights.tensor import StoredTensor


def open_gguf(name: str, path: Path) -> Checkpoint:
    metadata, entries = read_header(path)
    if metadata.get("split.count", 0) not in (0, 1):
        raise ModelError(f"{path} is one part of a split model; join it with llama-gguf-split")
    tensors = {}
    for entry in entries:
        if not can_decode(entry.type) or (len(entry.shape) == 1 and entry.type not in FLOAT_TYPES):
            raise ModelError(
                f"{path}: tensor {entry.name} has the unsupported type {entry.type.name}"
            )
        read = file_reader(path, entry.start)
        tensor = StoredTensor(name=entry.name, type=entry.type, shape=entry.shape, read=read)
        tensors[entry.name] = tensor
    config, tensors = translate(metadata, tensors)
    return Checkpoint(
        name=name,
        path=path,
        weight_files=(path,),
        config=config,
        tensors=tensors,
        gguf_metadata=metadata,
    )
