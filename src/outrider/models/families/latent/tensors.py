"""The names of MLA's and the indexer's tensors, and the views that the decoder takes of them."""

import re
from collections.abc import Iterator

import numpy as np

from outrider.models.attention.indexer import SharedSelection
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.rearranging import StoredModule, flattened
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor

# For each of the decoder's modules, its name under a folder's `self_attn.`, and in a GGUF file.
_IN_FOLDERS = {
    "attn_q": "q_proj",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_kv_b": "kv_b_proj",
    "indexer_q_b": "indexer.wq_b",
    "indexer_k": "indexer.wk",
    "indexer_k_norm": "indexer.k_norm",
    "indexer_proj": "indexer.weights_proj",
    "indexer_gate": "indexer.index_kpool_compress_gate",
    "indexer_ape": "indexer.index_kpool_compress_ape",
}
_IN_GGUF = {
    "indexer_q_b": "indexer.attn_q_b",
    "indexer_k": "indexer.attn_k",
    "indexer_k_norm": "indexer.k_norm",
    "indexer_proj": "indexer.proj",
    "indexer_gate": "indexer_compressor_gate",
    "indexer_ape": "indexer_compressor_ape",
}
_OWN_NAMES = {stored: own for each in (_IN_FOLDERS, _IN_GGUF) for own, stored in each.items()}
# Once their rows are in order, these end with the rows that rotate.
_ROTATED = {"attn_q": "attn_q_rope", "attn_q_b": "attn_q_rope", "attn_kv_a_mqa": "attn_k_rope"}
_OF_EACH_HEAD = {"k_b_proj.#": "attn_k_b", "v_b_proj.#": "attn_v_b"}  # `adapt_mla` makes these.
_PREFIX = re.compile(r"blk\.([0-9]{1,9})\.|(?:\w+\.){0,3}layers\.([0-9]{1,9})\.self_attn\.")


def modules_in(is_gguf: bool, rotates: bool = True) -> dict[str, str]:
    """Return the modules for a `Naming`."""
    prefix, modules = "blk.#." if is_gguf else "layers.#.self_attn.", dict(_OF_EACH_HEAD)
    for own, in_folders in _IN_FOLDERS.items():
        held = f"{own} {_ROTATED[own]}" if rotates and own in _ROTATED else own
        modules[_IN_GGUF.get(own, own) if is_gguf else in_folders] = held
    return {prefix + stored: held for stored, held in modules.items()}


def own_name(module: str) -> str:
    """Return the decoder's name for a stored module of some layer's attention."""
    rest = module[match.end() :] if (match := _PREFIX.match(module)) else ""
    return _OWN_NAMES.get(rest, rest)


def has_quantized_kv_b(checkpoint: Checkpoint) -> bool:
    endings, tensors = (".kv_b_proj.weight", ".attn_kv_b.weight"), checkpoint.tensors
    return any(tensors[name].type not in FLOAT_TYPES for name in tensors if name.endswith(endings))


def attention_modules(
    checkpoint: Checkpoint, tensors: dict[str, StoredTensor]
) -> Iterator[tuple[int, StoredModule]]:
    """Yield the attention of each layer that a checkpoint holds, with the decoder's names."""
    matches = filter(None, map(_PREFIX.match, checkpoint.tensors))
    numbers = {match[0]: int(match[1] or match[2]) for match in matches}
    spellings = _IN_GGUF if checkpoint.is_gguf else _IN_FOLDERS
    for prefix, number in numbers.items():
        yield number, StoredModule(checkpoint.name, prefix, tensors, spellings)


def adapt_mla(module: StoredModule, attention: MultiHeadLatentAttention) -> None:
    if not module.has("attn_k_b.weight"):
        _split_kv_b(module, attention)
    if isinstance(indexer := attention.indexer, SharedSelection):
        _drop_indexer(module)
    elif indexer and indexer.pool_size:
        name = "indexer_ape.weight" if module.has("indexer_ape.weight") else "indexer_ape"
        module.put(name, flattened(module.take(name, indexer.pool_size, indexer.head_size)))


def _split_kv_b(module: StoredModule, attention: MultiHeadLatentAttention) -> None:
    """Cut each head's key and value matrix from the one that a folder or an old GGUF file has."""
    keys, values, latent = attention.key_size, attention.value_size, attention.latent_size
    both = module.take("attn_kv_b.weight", attention.heads * (keys + values), latent)
    for head in range(attention.heads):
        first = head * (keys + values)
        to_keys = both.part(first, (keys, latent))
        # A quantized block runs along a row, so only floats can be transposed.
        to_keys = to_keys if to_keys.type in FLOAT_TYPES else to_keys.mapped(np.asarray)
        module.put(f"k_b_proj.{head}.weight", to_keys.transposed())
        module.put(f"v_b_proj.{head}.weight", both.part(first + keys, (values, latent)))


def _drop_indexer(module: StoredModule) -> None:
    """Some converters fill a layer that shares a selection with a copy of the last indexer."""
    for own in _IN_GGUF:
        for kind in "", ".weight", ".bias":
            module.tensors.pop(module.stored_name(own + kind), None)
