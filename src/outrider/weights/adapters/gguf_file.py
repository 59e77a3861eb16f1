"""Opens the GGUF file that llama.cpp's `convert_lora_to_gguf.py` writes."""

import reprlib

from outrider.api.errors import ModelError
from outrider.weights.adapters.stored import StoredAdapter, paired
from outrider.weights.gguf.header import read_header
from outrider.weights.listing import Listing
from outrider.weights.tensor import INTEGER_TYPES


def open_gguf_adapter(name: str, listing: Listing, file: str) -> StoredAdapter:
    metadata, tensors = read_header(listing.file(file))
    if metadata.get("general.type") != "adapter":
        raise ModelError(f"{name} is not a LoRA adapter: its general.type is not 'adapter'")
    if (kind := metadata.get("adapter.type")) != "lora":
        raise ModelError(
            f"{name} has the adapter.type {reprlib.repr(kind)}; only lora is supported"
        )
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{name} is an aLoRA adapter, which is not supported")
    alpha = metadata.get("adapter.lora.alpha", 0)
    if not (isinstance(alpha, int | float) and abs(alpha) < 1e9):
        raise ModelError(f"{name} has the unusable adapter.lora.alpha {reprlib.repr(alpha)}")
    if odd := next((tensor for tensor in tensors if tensor.type in INTEGER_TYPES), None):
        raise ModelError(f"{name}: tensor {odd.name} has the unsupported type {odd.type.name}")
    suffixes = ".weight.lora_a", ".weight.lora_b"
    return StoredAdapter(
        name=name,
        folder=listing.folder,
        # As in llama.cpp, an alpha of 0 means no scaling.
        pairs=paired(name, tensors, suffixes, lambda _, rank: alpha / rank if alpha else 1.0),
        gguf_architecture=str(metadata.get("general.architecture")),
    )
