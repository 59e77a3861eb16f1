"""Opens a GGUF file, or the parts of a split one, as a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.errors import ModelError
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.gguf.header import read_header
from outrider.weights.gguf.nvfp4 import with_global_scales
from outrider.weights.listing import Listing
from outrider.weights.mixed_parts import require_one_quantization
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import INTEGER_TYPES, TOKEN_MAP, StoredTensor
from outrider.weights.weight_file import WeightFile


def open_gguf(name: str, listing: Listing, parts: Sequence[str]) -> Checkpoint:
    files = [listing.file(part) for part in parts]
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    by_file: dict[str, list[StoredTensor]] = {}
    for number, file in enumerate(files):
        own, by_file[file.label] = read_header(file)
        if number == 0:
            metadata = own
        _require_place(file, own, metadata, number, len(files))
        for tensor in by_file[file.label]:
            _require_supported(file, tensor)
            if tensor.name in tensors:
                raise ModelError(f"{file.label} repeats the model's tensor {tensor.name}")
            tensors[tensor.name] = tensor
    if len(files) > 1 and metadata.get("split.tensors.count") != len(tensors):
        raise ModelError(
            f"{files[0].label} and its other parts hold {len(tensors)} tensors, which is not what "
            "it declares; download all the parts again"
        )
    # With an importance matrix, or an MTP layer, one layer may rightly have types of its own.
    layers = 2 if any("imatrix" in key or "nextn" in key for key in metadata) else 1
    require_one_quantization(by_file, "join them with llama-gguf-split --merge", layers)
    if metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{name} is a LoRA adapter, not a whole model; "
            "give its base model, and this file as --lora"
        )
    return Checkpoint(
        name=name,
        path=listing.folder / parts[0],
        weight_files=tuple(listing.folder / part for part in parts),
        config={},
        tensors=with_global_scales(name, tensors),
        gguf_metadata=metadata,
    )


def _require_place(
    file: WeightFile, own: Mapping[str, Any], first: Mapping[str, Any], number: int, count: int
) -> None:
    if count == 1:
        if own.get("split.count", 0) not in (0, 1):  # Merging the parts leaves a zero.
            raise ModelError(
                f"{file.label} is one part of a split model; "
                "the parts must keep their names, like NAME-00001-of-00003.gguf"
            )
        return
    place = [own.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
    if place != [number, count, first.get("split.tensors.count")]:
        raise ModelError(
            f"{file.label} is not part {number + 1} of {count} of this model; download it again"
        )
    for key in sorted(own.keys() & first.keys()):
        if key.startswith("general.") and key != "general.alignment" and own[key] != first[key]:
            raise ModelError(
                f"{file.label} belongs to another model than the first part does, since their "
                f"{key} differs; download all the parts again"
            )


def _require_supported(file: WeightFile, tensor: StoredTensor) -> None:
    if tensor.type in INTEGER_TYPES:
        is_supported = tensor.name == TOKEN_MAP
    else:  # Only matrices may be quantized.
        is_supported = tensor.type in FLOAT_TYPES or len(tensor.shape) > 1
    if not is_supported:
        raise ModelError(
            f"{file.label}: tensor {tensor.name} has the unsupported type {tensor.type.name}"
        )
