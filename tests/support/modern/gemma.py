"""Tiny Gemma 3 and 4 checkpoints, and their GGUF files as llama.cpp's converter writes them."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from tests.support import gguf_files
from tests.support.checkpoints import SHAPE, VOCAB_SIZE, oracle_logits, write_folder

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_3 = {"head_dim": 48, "query_pre_attn_scalar": 48, "sliding_window": 7}
GEMMA_4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 18,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
SHARING = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 96,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "sliding_window": 9,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
_SIGLIP = {
    "model_type": "siglip_vision_model",
    **dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 8),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
}
_OTHER_SENSES = {
    "gemma3": [
        "vision_tower.vision_model.post_layernorm",
        "multi_modal_projector.mm_soft_emb_norm",
    ],
    "gemma4": ["model.vision_tower.encoder.layers.0.input_layernorm", "model.audio_tower.norm"],
    "gemma4_unified": ["model.vision_embedder.patch_ln1", "model.embed_audio.norm"],
}
# Those that the gguf package has no name for.
_GGUF_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_projection.weight": "nextn.pre_projection.weight",
    "post_projection.weight": "nextn.post_projection.weight",
}


@dataclass(frozen=True)
class Case:
    """A `family` that does not end in "_text" has the layout of the models that also see."""

    family: str
    fields: dict

    def write(self, folder, **changes):
        fields, text_family = self.fields | changes, self.family.removesuffix("_text") + "_text"
        write_folder(folder, family=text_family, **fields)
        tensors = with_lively_scales(load_file(folder / "model.safetensors"), self.family)
        if self.family != text_family:
            tensors = _as_published(tensors, self.family)
            text = SHAPE | fields | {"model_type": text_family}  # it leaves out the defaults
            config = {"model_type": self.family, "text_config": text, "eos_token_id": 2}
            config |= {"vision_config": _SIGLIP} if self.family == "gemma3" else {}
            (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def write_gguf(self, path, folder, type_of=lambda name: Type.Q8_0):
        return write_gguf(path, folder, type_of)

    def oracle(self, folder, tokens):
        return oracle_logits(folder, tokens)


CASES = {
    "gemma3_text": Case("gemma3_text", GEMMA_3 | {"layer_types": [SLIDING, FULL]}),
    "gemma3": Case(
        "gemma3",
        GEMMA_3
        | {"num_hidden_layers": 6, "intermediate_size": 64, "sliding_window": 20}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4 with shared layers": Case("gemma4", GEMMA_4 | SHARING),
    "gemma4_text with experts": Case("gemma4_text", GEMMA_4 | KEYS_AS_VALUES | EXPERTS),
    "gemma4_unified": Case("gemma4_unified", GEMMA_4 | KEYS_AS_VALUES | {"sliding_window": 5}),
}


def with_lively_scales(tensors, family):
    """Layer scalars would all be one. Gemma 4 leaves attention's scale to the queries' norm."""
    changed = {}
    for number, (name, tensor) in enumerate(sorted(tensors.items())):
        if name.endswith("layer_scalar"):
            tensor = tensor * (0.6 + number % 5 / 20)
        elif name.endswith("q_norm.weight") and family.startswith("gemma4"):
            tensor = tensor / 4
        changed[name] = tensor
    return changed


def _as_published(tensors, family):
    prefix = "language_model.model." if family == "gemma3" else "model.language_model."
    tensors = {name.replace("model.", prefix, 1): each for name, each in tensors.items()}
    for name in [name for name in tensors if name.endswith("q_proj.weight")]:
        if name.replace("q_proj", "k_proj") not in tensors:  # a layer that shares keeps idle ones
            tensors |= {
                name.replace("q_proj", m): torch.ones(64, 128) for m in ("k_proj", "v_proj")
            }
            tensors[name.replace("q_proj", "k_norm")] = torch.ones(32)
    return tensors | {f"{module}.weight": torch.ones(8) for module in _OTHER_SENSES[family]}


def write_gguf(path, folder, type_of=lambda name: Type.Q8_0):
    """Of an assistant too."""
    whole = transformers.AutoConfig.from_pretrained(folder)
    config, is_assistant = whole.get_text_config(), whole.model_type.endswith("assistant")
    is_third = config.model_type == "gemma3_text"
    architecture = gguf.MODEL_ARCH.GEMMA3 if is_third else gguf.MODEL_ARCH.GEMMA4
    writer = gguf.GGUFWriter(
        path, gguf.MODEL_ARCH_NAMES[architecture] + "-assistant" * is_assistant
    )
    _add_common_fields(writer, config)
    (_add_gemma3_fields if is_third else _add_gemma4_fields)(writer, config)
    if is_assistant:
        writer.add_embedding_length_out(whole.backbone_hidden_size)
        writer.add_nextn_predict_layers(config.num_hidden_layers)
    gguf_files.add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for source, values in gguf_files.read_tensors(folder).items():
        if any(part in source for part in ("vision", "audio", "multi_modal", "masked_embedding")):
            continue
        name = _gguf_name(names, source.replace("language_model.", ""))
        values = values + 1 if is_third and name.endswith("norm.weight") else values
        kind = Type.F32 if values.ndim == 1 or "ffn_gate_inp" in name else Type[type_of(name).name]
        writer.add_tensor(name, gguf_files._encode(name, values, kind), raw_dtype=kind)
    gguf_files.finish(writer)
    return path


def _gguf_name(names, source):
    for ending, name in _GGUF_NAMES.items():
        if source.endswith(ending):
            return source.removesuffix(ending).replace("model.layers", "blk") + name
    return names.get_name(source.removesuffix(".weight")) + ".weight"


def _add_common_fields(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base(config.rope_parameters[FULL]["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters[SLIDING]["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_gemma3_fields(writer, config):
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    if (period := config.layer_types.index(FULL) + 1) != 6:
        writer.add_sliding_window_pattern(period)  # llama.cpp reads it, but its converter assumes 6
    if factor := config.rope_parameters[FULL].get("factor"):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(factor)


def _add_gemma4_fields(writer, config):
    count, shared = config.num_hidden_layers, config.num_kv_shared_layers
    layers, inner = [config.per_layer_config[n] for n in range(count)], config.intermediate_size
    doubled = [inner] * (count - shared) + [2 * inner] * shared
    kv_heads = [layer.num_key_value_heads for layer in layers]
    writer.add_feed_forward_length(doubled if config.use_double_wide_mlp else inner)
    writer.add_head_count_kv(kv_heads if len(set(kv_heads)) > 1 else kv_heads[0])
    writer.add_key_length(layers[-1].head_dim)
    writer.add_key_length_swa(layers[0].head_dim)
    writer.add_rope_dimension_count(layers[-1].head_dim)
    writer.add_shared_kv_layers(shared)
    writer.add_sliding_window_pattern([kind == SLIDING for kind in config.layer_types])
    writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    if getattr(config, "enable_moe_block", False):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    pairs = layers[-1].head_dim // 2
    rotates = np.arange(pairs) < pairs * config.rope_parameters[FULL]["partial_rotary_factor"]
    writer.add_tensor("rope_freqs.weight", np.where(rotates, 1, 1e30).astype(np.float32))
