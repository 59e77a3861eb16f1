"""Flattens a head's config, from its authors' layout, the speculators layout or GGUF."""

from collections.abc import Mapping
from typing import Any

from outrider.models.gguf_config import config_of_gguf, unprefixed_metadata
from outrider.weights.checkpoint import Checkpoint

_GGUF_FIELDS = {
    "target_layers": "aux_hidden_state_layer_ids",
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
}


def settings_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    nested = map(config.get, ("transformer_layer_config", "dflash_config"))
    for part in (_eagle_settings(config), config, *nested):  # the later ones win
        if isinstance(part, Mapping):
            flat |= {key: value for key, value in part.items() if value is not None}
    flat.pop("text_config", None)  # In a head's config, it describes the target.
    match flat:
        case {"rope_parameters": {"sliding_attention": for_every_layer}}:
            flat["rope_parameters"] = for_every_layer
    if flat.get("speculators_model_type"):
        flat.setdefault("block_size", 8)
    if flat.get("speculators_model_type") == "dflash2":
        flat.setdefault("sliding_window_non_causal", True)
    if flat.get("model_type") == "qwen3":
        flat.setdefault("head_dim", 128)
    match flat:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": count}, *_]}}:
            flat["speculative_tokens"] = count
    return flat


def _eagle_settings(config: Mapping[str, Any]) -> Any:
    """Shift SpecForge's ids, which alone begin at 1, from layers' outputs to their inputs."""
    match settings := config.get("eagle_config"):
        case {"eagle_aux_hidden_state_layer_ids": [1, *_] as ids, **others}:
            aux_layers = [each + 1 if isinstance(each, int) else each for each in ids]
            return {**others, "eagle_aux_hidden_state_layer_ids": aux_layers}
    return settings


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.is_gguf:
        return settings_in_config(checkpoint.config)
    own = unprefixed_metadata(checkpoint)
    flat = {_GGUF_FIELDS.get(key, key): value for key, value in own.items()}
    flat["mask_token_id"] = own.get("tokenizer.ggml.mask_token_id")
    if isinstance(tokens := own.get("tokenizer.ggml.tokens"), list):
        flat["vocab_size"] = len(tokens)
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        flat["layer_types"] = ["sliding_attention" if on else "full_attention" for on in pattern]
    if output := checkpoint.tensors.get("output.weight"):
        flat["draft_vocab_size"] = output.shape[0]
    return settings_in_config(flat | config_of_gguf(checkpoint))
