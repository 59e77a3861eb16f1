"""Tiny configs that use each family's every feature, on top of `SHAPE`."""

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96}
MULTIPLIERS = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GLM = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "num_hidden_layers": 3,
    "attention_bias": True,
    "use_qk_norm": True,
}
OPT = {"ffn_dim": 256, "init_std": 0.1}


def rope(kind, **fields):
    original = {"original_max_position_embeddings": 64}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **original, **fields}}


LONG_ROPE = {"original_max_position_embeddings": 64} | rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + pair / 20 for pair in range(12)],
    long_factor=[1.0 + pair for pair in range(12)],
)

# By name, the `model_type` and the fields. GGUF files can hold all of these.
CONVERTIBLE = {
    "llama": ("llama", {}),
    "llama 3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "mistral": ("mistral", {"head_dim": 48, "sliding_window": None}),
    "qwen2 with yarn": ("qwen2", {"tie_word_embeddings": True} | rope("yarn", factor=8.0)),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "granite": ("granite", MULTIPLIERS),
    "phi3 with a window": ("phi3", {"sliding_window": 21}),
    "phi3 with longrope": ("phi3", LONG_ROPE),
    "gpt2": ("gpt2", {}),
    "granitemoe": ("granitemoe", EXPERTS | MULTIPLIERS),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", GLM),
}
CASES = CONVERTIBLE | {
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 72}),
    "mistral with a window": ("mistral", {"sliding_window": 5}),
    "mistral with some windows": (
        "mistral",
        {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2 with some windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "yarn, in full": (
        "llama",
        rope("yarn", factor=8.0, beta_fast=4.0, truncate=False, mscale=2.0, mscale_all_dim=0.5),
    ),
    "gpt2, scaled by depth": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "hidden_size": 72, "n_inner": 100},
    ),
    "qwen3_moe, partly dense": (
        "qwen3_moe",
        QWEN3_MOE | {"mlp_only_layers": [1], "moe_intermediate_size": 40},
    ),
}
