"""Tells which of a folder's or a repository's files are the model's weights."""

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json
from outrider.weights.gguf.choice import WantedModel, choose_model, gguf_models, parts_of
from outrider.weights.listing import Listing, comma_list

WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INDEXES = tuple(f"{whole}.index.json" for whole in WHOLE_FILES)
_ADAPTER_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    "adapters.safetensors",  # MLX's name
)
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".ggml"),
    *(".onnx", ".h5", ".msgpack", ".npz", ".ot", ".tflite"),
)


class AdapterError(ModelError):
    """A folder or a repository holds only an adapter."""


def is_folder_model(listing: Listing) -> bool:
    """Check for a Hugging Face model. Without known weights, its config may still explain it."""
    if _has_folder_weights(listing):
        return True
    return "config.json" in listing.names and not gguf_models(listing.names)


def _has_folder_weights(listing: Listing) -> bool:
    return any(name in listing.names for name in WHOLE_FILES + INDEXES)


def refuse_adapter(listing: Listing) -> None:
    """Refuse a LoRA adapter, even beside whole weights, to which transformers would apply it."""
    if not (files := comma_list(name for name in _ADAPTER_FILES if name in listing.names)):
        return
    if _has_folder_weights(listing):
        otherwise = "to run the weights without it, give a folder that lacks those files"
    elif gguf_models(listing.names):
        otherwise = "to run a GGUF model as it is, name its file or its tag"
    else:
        raise AdapterError(
            f"{listing.label} is a LoRA adapter ({files}), not a whole model; "
            "give its base model, and the adapter as --lora"
        )
    raise ModelError(
        f"{listing.label} holds a LoRA adapter ({files}) beside its weights; keep the adapter's "
        f"files in a folder of their own and give that as --lora, or {otherwise}"
    )


def folder_weights(listing: Listing) -> list[str]:
    """List a Hugging Face folder's weight files. Its index, if it has one, must be on disk."""
    for whole, index in zip(WHOLE_FILES, INDEXES, strict=True):
        if whole in listing.names:
            return [whole]
        if index in listing.names:
            return _shards(listing, index)
    raise _no_weights(listing)


def gguf_weights(listing: Listing, wanted: WantedModel, default: str | None = None) -> list[str]:
    """List the parts of the GGUF model that has the tag, of the only one, or of the default."""
    models = gguf_models(listing.names)
    if models:
        return parts_of(listing, choose_model(listing.label, models, wanted, default))
    if tag := wanted.tag:
        raise ModelError(f"{listing.label} has no GGUF model to pick with :{tag}; leave that out")
    raise _no_weights(listing)


def _shards(listing: Listing, index: str) -> list[str]:
    places = read_model_json(listing.folder / index).get("weight_map")
    shards = list(places.values()) if isinstance(places, dict) else []
    if not shards or not all(isinstance(shard, str) and "/" not in shard for shard in shards):
        raise ModelError(
            f"{listing.label}: {index} needs a weight_map from tensors to files in the same folder"
        )
    shards = sorted(set(shards))
    for shard in shards:
        if shard not in listing.names:
            raise ModelError(f"{listing.label} lacks the shard {shard}, which {index} lists")
    return shards


def _no_weights(listing: Listing) -> ModelError:
    others = comma_list(name for name in listing.names if name.endswith(_WEIGHT_SUFFIXES))
    return ModelError(
        f"{listing.label} has {f'only {others}' if others else 'no weights'}; it needs "
        f"{' or '.join(WHOLE_FILES)} (or shards with their .index.json), or a GGUF model"
    )
