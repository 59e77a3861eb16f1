"""Translates a GGUF file's metadata into the fields of a config.json."""

import reprlib
from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType

from outrider.api.errors import ModelError
from outrider.models.families import FAMILIES
from outrider.weights.checkpoint import Checkpoint

_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.causal": "is_causal",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
}
# llama.cpp's defaults for missing keys, where they differ from a family's.
_DEFAULTS = {
    "head_dim": None,
    "rope_theta": 10000.0,
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
}
_ZERO_MEANS_NONE = ("sliding_window", "n_group", "topk_group", "original_max_position_embeddings")
# As in llama.cpp, yarn_attn_factor is ignored: it may be the amplitude, or a factor of that.
_YARN_FIELDS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_MOST_ROPE_FACTORS = 2048


def config_of_gguf(checkpoint: Checkpoint) -> dict[str, Any]:
    own, tensors = unprefixed_metadata(checkpoint), checkpoint.tensors
    architecture = checkpoint.gguf_metadata.get("general.architecture")
    _refuse_unsupported_keys(checkpoint, own)
    stated = _renamed(own, _FIELDS)
    config = _DEFAULTS | {k: v for k, v in stated.items() if v or k not in _ZERO_MEANS_NONE}
    config |= {
        "model_type": _model_type(architecture, bool(config.get("num_local_experts"))),
        "tie_word_embeddings": True,  # unless the file has an output matrix
        "attention_bias": _any_layer_has(checkpoint, ".attn_q.bias", ".attn_qkv.bias"),
        "mlp_bias": _any_layer_has(checkpoint, ".ffn_up.bias"),
        "use_qk_norm": _any_layer_has(checkpoint, ".attn_q_norm.weight"),
        "rope_scaling": _rope_scaling(own, checkpoint),
        "rope_freqs": _rope_factors(checkpoint, "rope_freqs"),
    }
    if embedding := tensors.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]
    match config:
        case {"num_hidden_layers": int(blocks), "num_nextn_predict_layers": int(mtp_layers)}:
            config["num_hidden_layers"] = blocks - mtp_layers
    family = FAMILIES.get(str(config["model_type"]))
    return config | (family.gguf_fields(own, checkpoint) if family else {})


def unprefixed_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the metadata, without the architecture's name in front of the model's own keys."""
    prefix = f"{checkpoint.gguf_metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in checkpoint.gguf_metadata.items()}


def _refuse_unsupported_keys(checkpoint: Checkpoint, own: Mapping[str, Any]) -> None:
    """Refuse a value with which llama.cpp would compute something that this decoder does not."""
    architecture = str(own.get("general.architecture"))
    supported: dict[str, tuple[object, ...]] = {}
    if "rope_factors_long.weight" not in checkpoint.tensors:
        supported["rope.scaling.attn_factor"] = (1,)
    if architecture.startswith("granite"):  # Here this key switches RoPE on and off.
        supported["rope.scaling.finetuned"] = (True,)
    if architecture == "deepseek2":  # Mistral's models in it scale their queries by position.
        supported["attention.temperature_scale"] = (0,)
    if architecture == "glm4moe":
        supported["expert_gating_func"] = (0, ExpertGatingFuncType.SIGMOID)
    for key, values in supported.items():
        if key in own and own[key] not in values:
            raise ModelError(
                f"{checkpoint.name} sets {architecture}.{key} to {reprlib.repr(own[key])}, "
                "which is not supported"
            )


def _any_layer_has(checkpoint: Checkpoint, *endings: str) -> bool:
    """Look for a tensor in every layer, since a file of MTP layers alone has no layer 0."""
    return any(name.endswith(endings) for name in checkpoint.tensors)


def _model_type(architecture: object, has_experts: bool) -> object:
    if architecture == "llama" and has_experts:
        return "mixtral"
    if architecture == "glm5next":  # Unsloth's files differ from llama.cpp's only in this name.
        return "glm5_next"
    known = (name for name, family in FAMILIES.items() if family.gguf_architecture == architecture)
    return next(known, architecture) if architecture else None


def _rope_scaling(own: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any] | None:
    if long_factor := _rope_factors(checkpoint, "rope_factors_long"):
        return {
            "rope_type": "longrope",
            "long_factor": long_factor,
            "short_factor": _rope_factors(checkpoint, "rope_factors_short"),
            "attention_factor": own.get("rope.scaling.attn_factor"),
        }
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    if not factor or kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": factor} | _renamed(own, _YARN_FIELDS)
    match own:
        # MLA's files have a tenth of mscale_all_dim, which equals mscale in every published model.
        case {"attention.kv_lora_rank": _, "rope.scaling.yarn_log_multiplier": float(tenth)}:
            scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth or None)
    return scaling


def _rope_factors(checkpoint: Checkpoint, module: str) -> list[float]:
    tensor = checkpoint.tensors.get(f"{module}.weight")
    if tensor and (len(tensor.shape) > 1 or not 0 < tensor.shape[0] <= _MOST_ROPE_FACTORS):
        raise ModelError(f"{checkpoint.name}: {tensor.name} has shape {list(tensor.shape)}")
    return list(tensor.floats().tolist()) if tensor else []


def _renamed(own: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    return {field: own[key] for key, field in fields.items() if key in own}
