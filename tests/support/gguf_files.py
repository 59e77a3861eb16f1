"""Converts a tiny folder of any family as llama.cpp does, with the gguf package's own names."""

import json
import math
import re

import gguf
import numpy as np
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from outrider.backends.trial_models import random_tensor
from outrider.weights.types import WeightType

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "glm4_moe": gguf.MODEL_ARCH.GLM4_MOE,
}
INTERLEAVED = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE, gguf.MODEL_ARCH.GRANITE_MOE)
# The writer's method for each field of a config.
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "layer_norm_epsilon": "layer_norm_eps",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
}


def write_gguf(path, folder, type_of=lambda name: Type.Q8_0, edit=None, keep=lambda name: True):
    """`edit` may change the writer before it writes, and `keep` chooses among the tensors."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    stored = read_tensors(folder)
    if mtp_layers := sum(name.endswith(".eh_proj.weight") for name in stored):
        config.num_hidden_layers += mtp_layers
        writer.add_nextn_predict_layers(mtp_layers)
    add_fields(writer, config)
    if config.model_type == "glm4_moe":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    if config.model_type == "phi3":
        writer.add_sliding_window(config.sliding_window or 0)
    if rope := getattr(config, "rope_parameters", None):
        add_rope(writer, config, rope)
    add_tokenizer(writer, folder, config)

    for name, values in _tensors(stored, config, architecture).items():
        if not keep(name):
            continue
        is_kept = values.ndim == 1 or name.endswith(("gate_inp.weight", "position_embd.weight"))
        kind = Type.F32 if is_kept else Type[type_of(name).name]
        writer.add_tensor(name, _encode(name, values, kind), raw_dtype=kind)
    if edit:
        edit(writer)
    finish(writer)
    return path


def read_tensors(folder):
    stored = {}
    for file in folder.glob("*.safetensors"):
        stored |= {name: tensor.float().numpy() for name, tensor in load_file(file).items()}
    return stored


def add_fields(writer, config):
    for field, key in KEYS.items():
        if (value := getattr(config, field, None)) is not None:
            getattr(writer, f"add_{key}")(value)


def interleave(values, config):
    """Reorders the rows of a query or key projection, for a RoPE that rotates neighbours."""
    heads = values.reshape(-1, 2, _head_size(config) // 2, *values.shape[1:])
    return heads.swapaxes(1, 2).reshape(values.shape)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def add_rope(writer, config, rope):
    size = int(_head_size(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "longrope":
        stretch = config.max_position_embeddings / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, original)))
        for length in ("long", "short"):
            factors = np.array(rope[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)
    if kind == "llama3":
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS[kind](config)
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / scaled.numpy()).astype(np.float32))


def _tensors(stored, config, architecture):
    names, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for source, values in _with_stacked_experts(stored).items():
        source = source.replace("correction_bias", "correction.bias")
        name = names.get_name(source, (".weight", ".bias"))
        if architecture in INTERLEAVED and re.search(r"\.attn_[qk]\.", name):
            values = interleave(values, config)
        if config.model_type == "gpt2" and name.startswith("blk."):
            values = values.T
        if config.model_type == "glm4_moe":
            name = name.replace("ffn_norm", "post_attention_norm")
        tensors[name] = np.ascontiguousarray(values)
    return tensors


def _with_stacked_experts(stored):
    tensors = {}
    for name, values in stored.items():
        if name.endswith("moe.input_linear.weight"):
            for part, half in zip(("w1", "w3"), np.split(values, 2, axis=1), strict=True):
                tensors[name.replace("input_linear", f"experts.{part}")] = half
        elif ".experts.0." in name:
            each = (name.replace(".experts.0.", f".experts.{i}.") for i in range(len(stored)))
            stack = np.stack([stored[expert] for expert in each if expert in stored])
            tensors[name.replace(".experts.0.", ".experts.")] = stack
        elif ".experts." not in name:
            tensors[name] = values
    return tensors


def _encode(name, values, kind):
    """Where the package can only decode a type, the blocks are random."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        data = random_tensor(name, values.shape, WeightType[kind.name]).read(0, math.prod(shape))
        return np.frombuffer(data, np.uint8).reshape(shape)


def add_tokenizer(writer, folder, config):
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    special = {token["id"] for token in description["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [
        gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL
        for index in range(len(tokens))
    ]
    padding = [f"[PAD{index}]" for index in range(len(tokens), config.vocab_size)]
    merges = description["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(config.eos_token_id)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])
