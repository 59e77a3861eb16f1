"""Tiny Qwen3.5 and Qwen3-Next checkpoints, and GGUF files as llama.cpp's converter writes them."""

import json
import re
from dataclasses import dataclass
from itertools import product

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from tests.support import gguf_files
from tests.support.checkpoints import oracle_logits, write_folder

LINEAR, FULL = "linear_attention", "full_attention"
SHAPE = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
}
VISION = {"visual.blocks.0.attn.qkv.weight": (24, 8), "visual.merger.norm.weight": (8,)}
NEXTN = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}
# Newer converters always write the first two, and the last with `--fuse-qkv`.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


@dataclass(frozen=True)
class Case:
    """With `is_published`, the layout of the models that also see, whose experts are stacked."""

    family: str
    fields: dict
    is_published: bool = False

    def write(self, folder, **changes):
        write_folder(folder, family=self.family, **SHAPE | self.fields | changes)
        stored = load_file(folder / "model.safetensors")
        tensors = {name.replace("language_model.", ""): each for name, each in stored.items()}
        for name, each in tensors.items():
            if name.endswith("A_log"):  # or the state would be forgotten within a token or two
                tensors[name] = torch.linspace(-5, -1, len(each)) + 0.1 * each
        tensors = with_each_expert_apart(tensors)
        if self.is_published:
            tensors = with_stacked_experts(tensors)
            tensors = {re.sub("^model", "model.language_model", n): t for n, t in tensors.items()}
            tensors |= {f"model.{name}": torch.ones(shape) for name, shape in VISION.items()}
            _nest_config(folder / "config.json")
        replace_tensors(folder, tensors)
        return folder

    def write_gguf(self, path, folder, type_of=lambda name: Type.Q8_0):
        return write_gguf(path, folder, type_of)

    def oracle(self, folder, tokens):
        return oracle_logits(folder, tokens)


CASES = {
    "qwen3.5": Case("qwen3_5_text", {"tie_word_embeddings": True}, is_published=True),
    "qwen3.5, text only": Case(
        "qwen3_5_text",
        {
            "num_hidden_layers": 3,
            "layer_types": [FULL, LINEAR, LINEAR],
            "linear_num_value_heads": 2,
            "linear_conv_kernel_dim": 3,
        },
    ),
    "qwen3.5 moe": Case(
        "qwen3_5_moe_text",
        EXPERTS | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]},
        is_published=True,
    ),
    "qwen3.5 moe, text only": Case(
        "qwen3_5_moe_text",
        EXPERTS | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]},
    ),
    "qwen3_next": Case(
        "qwen3_next",
        EXPERTS
        | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "linear_value_head_dim": 16}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
    ),
}


def replace_tensors(folder, tensors):
    tensors = {name: each.clone() for name, each in tensors.items()}
    (folder / "model.safetensors").unlink()  # whoever has mapped it keeps the old one
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def with_each_expert_apart(tensors):
    apart = {}
    for name, each in tensors.items():
        if stack := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            parts = stack[2].split("_")
            for part, matrices in zip(parts, each.chunk(len(parts), dim=1), strict=True):
                apart |= {f"{stack[1]}.{i}.{part}_proj.weight": m for i, m in enumerate(matrices)}
        else:
            apart[name] = each
    return apart


def with_stacked_experts(tensors):
    stacked = {name: each for name, each in tensors.items() if ".experts." not in name}
    for name in tensors:
        if name.endswith(".mlp.gate.weight"):
            experts, count = name.replace("gate.weight", "experts"), len(tensors[name])
            gates, ups, downs = (
                torch.stack([tensors[f"{experts}.{i}.{part}_proj.weight"] for i in range(count)])
                for part in ("gate", "up", "down")
            )
            stacked[f"{experts}.gate_up_proj"] = torch.cat([gates, ups], dim=1)
            stacked[f"{experts}.down_proj"] = downs
    return stacked


def _nest_config(path):
    text = json.loads(path.read_text()) | {"mtp_num_hidden_layers": 1}
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {
        "architectures": [architecture],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 2},
    }
    path.write_text(json.dumps(config))


def write_gguf(
    path, folder, type_of=lambda name: Type.Q8_0, keep=lambda name: True, fused=(), qwen4_part=None
):
    """`keep` chooses among the tensors, and `fused` among the keys of `FUSED`."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    has_experts = hasattr(config, "num_experts")
    architecture = gguf.MODEL_ARCH.QWEN35MOE if has_experts else gguf.MODEL_ARCH.QWEN35
    architecture = gguf.MODEL_ARCH.QWEN3NEXT if config.model_type == "qwen3_next" else architecture
    writer = gguf.GGUFWriter(
        path, "qwen4exp" if qwen4_part else gguf.MODEL_ARCH_NAMES[architecture]
    )
    stored = with_each_expert_apart(load_file(folder / "model.safetensors"))
    _describe(writer, config, spare_layers=int("mtp.pre_fc_norm_hidden.weight" in stored))
    if has_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    gguf_files.add_tokenizer(writer, folder, config)
    tensors = qwen4_part(writer, config, stored) if qwen4_part else {}
    tensors |= _converted(stored, config, architecture)
    for whole, layer in product(fused, range(config.num_hidden_layers + 1)):
        parts = [f"blk.{layer}.{part}.weight" for part in FUSED[whole]]
        if all(part in tensors for part in parts):
            tensors[f"blk.{layer}.{whole}.weight"] = np.vstack(list(map(tensors.pop, parts)))
    for name, values in tensors.items():
        if keep(name):
            is_kept = values.ndim == 1 or "conv1d" in name or "gate_inp" in name
            kind = Type.F32 if is_kept else Type[type_of(name).name]
            writer.add_tensor(name, gguf_files._encode(name, values, kind), raw_dtype=kind)
    gguf_files.finish(writer)
    return path


def _describe(writer, config, spare_layers):
    for field, key in gguf_files.KEYS.items():
        if key not in ("block_count", "expert_count") and hasattr(config, field):
            getattr(writer, f"add_{key}")(getattr(config, field))
    writer.add_block_count(config.num_hidden_layers + spare_layers)
    if spare_layers:
        writer.add_nextn_predict_layers(spare_layers)
    gguf_files.add_rope(writer, config, config.rope_parameters)
    if sections := config.rope_parameters.get("mrope_section"):
        writer.add_rope_dimension_sections([*sections, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    recurs = [kind == LINEAR for kind in config.layer_types]
    interval = recurs.index(False) + 1
    writer.add_full_attention_interval(interval)
    if recurs != [bool((n + 1) % interval) for n in range(len(recurs))]:
        flags = recurs + [False] * spare_layers
        writer.add_array(f"{writer.arch}.attention.recurrent_layers", flags)


def _converted(stored, config, architecture):
    last = config.num_hidden_layers
    names = gguf.get_tensor_name_map(architecture, last + 1)
    arrays = {name: each.float().numpy() for name, each in stored.items() if "visual" not in name}
    for source, values in gguf_files._with_stacked_experts(arrays).items():
        source = source.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        source = source.replace("mtp.layers.0", f"model.layers.{last}")
        if "in_proj_qkvz" in source:
            yield from _ungrouped(f"blk.{source.split('.')[2]}", values, config)
            continue
        if own := NEXTN.get(source.removesuffix(".weight")):
            name = f"blk.{last}.nextn.{own}.weight"
        else:
            name = names.get_name(source, (".weight", ".bias"))
        values = values.squeeze()
        if "linear_attn" in source:
            values = -np.exp(values) if "A_log" in source else values
            values = values if config.model_type == "qwen3_next" else _tiled(name, values, config)
        elif name.endswith("norm.weight"):
            values = values + 1
        yield name, np.ascontiguousarray(values)


def _ungrouped(block, values, config):
    """Qwen3-Next stores a key head's queries, keys, values and gates together."""
    keys, hidden = config.linear_key_head_dim, config.hidden_size
    groups = values.reshape(config.linear_num_key_heads, -1, hidden)
    parts = np.split(groups, [keys, 2 * keys, keys + groups.shape[1] // 2], axis=1)
    *qkv, gates = (part.reshape(-1, hidden) for part in parts)
    return (f"{block}.attn_qkv.weight", np.vstack(qkv)), (f"{block}.attn_gate.weight", gates)


def _tiled(name, values, config):
    """Value heads go from being grouped by key head to taking the key heads in turn."""
    if "ssm_norm" in name:
        return values
    heads = config.linear_num_value_heads
    order = np.arange(heads).reshape(config.linear_num_key_heads, -1).T.ravel()
    rows = values.T if "ssm_out" in name else values
    start = max(len(rows) - heads * config.linear_value_head_dim, 0)  # past queries and keys
    moved = rows[start:].reshape(heads, -1)[order].reshape(rows[start:].shape)
    rows = np.concatenate([rows[:start], moved])
    return rows.T if "ssm_out" in name else rows
