"""Converts a tiny folder with MLA as llama.cpp does. The gguf package lacks most of its names."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support import gguf_files

ARCHITECTURES = {"deepseek_v32": "deepseek32", "glm_moe_dsa": "glm-dsa", "glm5_next": "glm5-next"}
# For each field of a config, its key.
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "index_kpool": "attention.indexer.kpool",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
YARN_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
# The modules of a layer that DeepSeek-V3 lacks.
NAMES = {
    **{f"{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"{letter}_conv1d": f"ssm_conv1d_{letter}" for letter in "qkv"},
    **{f"{pair}_proj": f"ssm_{pair}" for pair in ("f_a", "f_b", "g_a", "g_b")},
    **{module: f"nextn.{module}" for module in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
    "b_proj": "ssm_beta",
    "o_norm": "ssm_norm",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "indexer.wq_b": "indexer.attn_q_b",
    "indexer.wk": "indexer.attn_k",
    "indexer.k_norm": "indexer.k_norm",
    "indexer.weights_proj": "indexer.proj",
    "indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
}
PUBLISHED_KDA_KEYS = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}
NEVER_QUANTIZED = re.compile(r"gate_inp|conv1d|hc_|indexer_compressor")


def write_gguf(path, folder, type_of=lambda name: Type.Q8_0, keep=bool, old=False, keys=()):
    """`keep` chooses among the tensors. `keys` override the rest of the metadata.

    An `old` file has `attn_kv_b`, and the first spelling of GLM-5.3-Flash's architecture.
    """
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    architecture = ARCHITECTURES.get(whole["model_type"], "deepseek2")
    architecture = architecture.replace("5-", "5") if old else architecture
    tensors = dict(_converted(gguf_files.read_tensors(folder), config, old))
    mtp_layers = sum(name.endswith("eh_proj.weight") for name in tensors)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (_described(config, mtp_layers, old) | dict(keys)).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    gguf_files.add_tokenizer(writer, folder, type("Config", (), config))
    for name, values in tensors.items():
        if keep(name):
            is_kept = values.ndim == 1 or NEVER_QUANTIZED.search(name)
            kind = Type.F32 if is_kept else Type[type_of(name).name]
            values = np.ascontiguousarray(values)
            writer.add_tensor(name, gguf_files._encode(name, values, kind), raw_dtype=kind)
    gguf_files.finish(writer)
    return path


def _described(config, mtp_layers, old):
    blocks, rotated = config["num_hidden_layers"] + mtp_layers, config["qk_rope_head_dim"]
    key_size, value_size = config["qk_nope_head_dim"] + rotated, config["v_head_dim"]
    kinds = config.get("mlp_layer_types")
    keys = {key: config.get(field) for field, key in KEYS.items()} | {
        "block_count": blocks,
        "nextn_predict_layers": mtp_layers or None,
        "leading_dense_block_count": (
            kinds.count("dense") if kinds else config["first_k_dense_replace"]
        ),
        "attention.head_count_kv": config["num_attention_heads"] if old else 1,
        "attention.key_length": key_size if old else config["kv_lora_rank"] + rotated,
        "attention.value_length": value_size if old else config["kv_lora_rank"],
        "attention.key_length_mla": None if old else key_size,
        "attention.value_length_mla": None if old else value_size,
        "attention.indexer.types": [t == "full" for t in config.get("indexer_types", ())] or None,
        "expert_weights_norm": config["norm_topk_prob"] or None,
        "expert_gating_func": {"softmax": 1, "sigmoid": 2}.get(config.get("scoring_func")),
    }
    if rope := config.get("rope_parameters"):
        keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope and rope["rope_type"] == "yarn":
        keys |= {f"rope.scaling.{key}": rope.get(field) for field, key in YARN_KEYS.items()}
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if "hc_mult" in config:
        kda = config.get("linear_attn_config") or {
            published: config[saved] for saved, published in PUBLISHED_KDA_KEYS.items()
        }
        attends = [int(kind != "linear_attention") for kind in config["layer_types"]]
        keys |= {
            "attention.head_count_kv": attends + [1] * mtp_layers,
            "ssm.conv_kernel": kda["short_conv_kernel_size"],
            "kda.head_dim": kda["head_dim"],
            "kda.gate_lower_bound": kda["gate_lower_bound"],
            "swiglu_clamp_exp": [config["swiglu_limit"]] * blocks,
            "swiglu_clamp_shexp": [config["swiglu_limit"]] * blocks,
        }
    return keys


def _converted(stored, config, old):
    usual = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config["num_hidden_layers"] + 1)
    for source, values in gguf_files._with_stacked_experts(stored).items():
        if re.search("visual|vision|mm_projector", source):
            continue
        source = source.replace("language_model.", "").replace("correction_bias", "correction.bias")
        parts = re.fullmatch(
            r"model\.layers\.(\d+)\.(?:self_attn\.)?(.*?)(\.weight|\.bias|)", source
        )
        layer, module, kind = parts.groups() if parts else ("", "", "")
        if module == "kv_b_proj" and not old:
            heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            to_keys, to_values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
            yield f"blk.{layer}.attn_k_b.weight", to_keys.swapaxes(1, 2)
            yield f"blk.{layer}.attn_v_b.weight", to_values
        elif module.startswith("hc_"):
            yield f"blk.{layer}.{module}.weight", values
        elif module in NAMES:
            values = -np.exp(values) if module == "A_log" else values
            yield f"blk.{layer}.{NAMES[module]}{kind}", values[None] if "conv" in module else values
        else:
            yield usual.get_name(source, (".weight", ".bias")), values
