"""GGUF's metadata and tensors, in Hugging Face's field names, tensor names and row order."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from outrider.weights.tensor import StoredTensor

_CONFIG_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "expert_count": "num_local_experts",
}
_MODULE_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def translate(
    metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    tensors = {_hugging_face_name(name): tensor for name, tensor in stored.items()}
    config = _config(metadata, tensors)
    if rope_factors := tensors.pop("rope_freqs.weight", None):
        config["rope_factors"] = rope_factors.floats().tolist()
    return config, {key: _mark_row_order(key, tensor, config) for key, tensor in tensors.items()}


def _hugging_face_name(name: str) -> str:
    match = _TENSOR_NAME.fullmatch(name)
    if not match or match[2] not in _MODULE_NAMES:
        return name
    layer = f"model.layers.{match[1]}." if match[1] else ""
    return f"{layer}{_MODULE_NAMES[match[2]]}.{match[3]}"


def _config(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    family = metadata.get("general.architecture")
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    config = {field: own[key] for key, field in _CONFIG_FIELDS.items() if key in own}
    config["model_type"] = family
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors
    config["attention_bias"] = "model.layers.0.self_attn.q_proj.bias" in tensors
    config["mlp_bias"] = "model.layers.0.mlp.up_proj.bias" in tensors
    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.shape[0]
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    scaling = own.get("rope.scaling.type", "linear")
    if factor and scaling != "none":
        config["rope_scaling"] = {"rope_type": scaling, "factor": factor}
    return config


def _mark_row_order(name: str, tensor: StoredTensor, config: Mapping[str, Any]) -> StoredTensor:
    heads = config.get("num_attention_heads")
    if ".k_proj." in name:
        heads = config.get("num_key_value_heads", heads)
    elif ".q_proj." not in name:
        return tensor
    if config["model_type"] != "llama" or not isinstance(heads, int) or heads < 1:
        return tensor
    return replace(tensor, interleaved_head_size=tensor.shape[0] // heads)
