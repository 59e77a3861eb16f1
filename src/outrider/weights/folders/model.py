"""Opens a Hugging Face folder: `config.json` beside one file of weights, or several shards."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders import mxfp4, quantized_modules
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.quantization_config import DeclaredQuantization, without_quantization
from outrider.weights.folders.safetensors_file import read_safetensors
from outrider.weights.folders.torch_file import read_torch
from outrider.weights.layout import WHOLE_FILES, folder_weights
from outrider.weights.listing import Listing
from outrider.weights.mixed_parts import require_one_quantization
from outrider.weights.tensor import HASH_CONSTANTS, TOKEN_MAP, TOKEN_ORDER, StoredTensor
from outrider.weights.types import WeightType
from outrider.weights.weight_file import WeightFile

ConfigCheck = Callable[[str, Mapping[str, Any]], object]

# These tables and masks follow from the config, or from a head's token map.
_DERIVED_SUFFIXES = (
    *("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "t2d"),
    *("embeddings.position_ids", "embeddings.token_type_ids"),
)
_HASH_SUFFIXES = tuple(f".ple_embedding.{name}" for name in HASH_CONSTANTS)


def open_folder(
    name: str, listing: Listing, check_config: ConfigCheck, is_editable: bool = False
) -> Checkpoint:
    """Open a folder. If its user can edit it, a key that has two values in a file is refused.

    JSON keeps only the last, which would undo an edit. A hub model was tested with that value.
    """
    if "config.json" not in listing.names:
        raise ModelError(f"{name} has no config.json beside its weights")
    config = read_model_json(listing.folder / "config.json", unique_keys=is_editable)
    for other in "generation_config.json", "tokenizer_config.json":
        if is_editable and other in listing.names:
            read_model_json(listing.folder / other, unique_keys=True)
    config, declared = without_quantization(name, listing, config)
    check_config(name, config)
    shards = folder_weights(listing)
    _require_usual_weights(name, config.get("transformers_weights"), shards)
    return Checkpoint(
        name=name,
        path=listing.folder,
        weight_files=tuple(listing.folder / shard for shard in shards),
        file_names=tuple(listing.names),
        config=config,
        tensors=_tensors(listing, shards, declared),
        default_quantization="q8_0",
    )


def _require_usual_weights(name: str, named: object, shards: list[str]) -> None:
    """Refuse a config whose `transformers_weights` makes transformers read another file."""
    usual = shards[0] if shards[0] in WHOLE_FILES else f"model{Path(shards[0]).suffix}.index.json"
    if named and named != usual:
        raise ModelError(
            f"{name}: config.json names its weights with transformers_weights, which is not "
            "supported; rename that file to model.safetensors, and delete the key"
        )


def _tensors(
    listing: Listing, shards: list[str], declared: DeclaredQuantization
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    mxfp4_parts: dict[str, FolderEntry] = {}
    module_parts: dict[str, FolderEntry] = {}
    parts: dict[str, list[StoredTensor]] = {}
    for shard in shards:
        file = listing.file(shard)
        part = parts[file.label] = []
        for entry in read_torch(file) if shard.endswith(".bin") else read_safetensors(file):
            if entry.name in tensors or entry.name in mxfp4_parts or entry.name in module_parts:
                raise ModelError(f"{listing.label} holds the tensor {entry.name} in two files")
            if entry.name.endswith(_DERIVED_SUFFIXES) or quantized_modules.is_unused(entry):
                continue
            if mxfp4.is_codes_or_scales(entry):
                mxfp4_parts[entry.name] = entry
            elif quantized_modules.is_quantized_part(entry):
                module_parts[entry.name] = entry
            else:
                tensors[entry.name] = _tensor(file, entry)
                part.append(tensors[entry.name])
    require_one_quantization(parts, "load them with transformers and call save_pretrained")
    modules = quantized_modules.joined(listing.label, module_parts.values(), declared)
    for tensor in mxfp4.joined(listing.label, mxfp4_parts) + modules:
        if tensor.name in tensors:
            raise ModelError(
                f"{listing.label} holds {tensor.name} both as floats and as {tensor.type.name}"
            )
        tensors[tensor.name] = tensor
    return tensors


def _tensor(file: WeightFile, entry: FolderEntry) -> StoredTensor:
    holds_integers = entry.name in (TOKEN_MAP, TOKEN_ORDER) or entry.name.endswith(_HASH_SUFFIXES)
    if entry.dtype not in ("F32", "F16", "BF16", *("I64", "I32") * holds_integers):
        raise ModelError(
            f"{file.label}: tensor {entry.name} has type {entry.dtype}; "
            "supported are F32, F16 and BF16"
        )
    if 0 in entry.shape:
        file.damaged(f"tensor {entry.name} is empty")
    kind = WeightType[entry.dtype]
    return StoredTensor(name=entry.name, type=kind, shape=entry.shape or (1,), read=entry.read)
