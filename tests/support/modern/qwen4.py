"""Tiny Qwen3.8-Flash-Next and Qwen4 checkpoints, whose indexer keeps a dozen positions."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from safetensors.torch import load_file

from tests.support.modern import qwen_hybrid
from tests.support.modern.qwen_hybrid import EXPERTS, FULL, LINEAR

SHAPE = {
    "hc_lowrank": 32,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 12,  # Shard 10 sorts before shard 2, and the last is shorter.
}
_GATES = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
# The gguf package does not know this architecture. These patterns rename its own modules.
_GGUF_NAMES = {
    r"^mtp\.hyper_connection_mixer\.": "blk.{last}.nextn.hc_head_",
    r"^mtp\.layers\.0\.": "blk.{last}.",
    r"^model\.layers\.": "blk.",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    **{f"_{part}": f"_{own}" for part, own in _GATES.items()},
    "_block_inject_weight": "_inject",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer": "indexer",
}
_OWN_MODULES = "hyper_connection", ".ple.", ".indexer.", "mtp.fc_"


@dataclass(frozen=True)
class Case(qwen_hybrid.Case):
    def write(self, folder, **changes):
        tensors = load_file(super().write(folder, **changes) / "model.safetensors")
        for name, each in tensors.items():
            if name.endswith(("ple.conv1d.weight", "block_inject_weight.weight")):
                tensors[name] = 0.3 * torch.randn_like(each)
        qwen_hybrid.replace_tensors(folder, tensors)
        return folder

    def write_gguf(self, path, folder, type_of=lambda name: Type.Q8_0):
        return write_gguf(path, folder, type_of)

    def oracle(self, folder, tokens):
        with torch.no_grad():
            return load(folder)(torch.tensor([tokens])).logits[0].numpy()


CASES = {
    "qwen4_exp": Case(
        "qwen4_exp_text",
        SHAPE
        | NGRAMS
        | EXPERTS
        | {"num_hidden_layers": 3, "layer_types": [FULL, LINEAR, FULL]}
        | {"output_gate_type": "sigmoid"},
        is_published=True,
    ),
    "qwen4": Case(
        "qwen4_text",
        SHAPE
        | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "num_key_value_heads": 1}
        | {"hc_count": 2, "indexer_compress_ratio": 2},
    ),
}
# GGUF files cannot hold two n-gram tables, SiLU gates or unnormalized routing.
IN_ODD_SIZES = Case(
    "qwen4_moe_text",
    SHAPE
    | NGRAMS
    | EXPERTS
    | {
        "hidden_size": 72,
        "num_hidden_layers": 3,
        "layer_types": [LINEAR, FULL, LINEAR],
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "norm_topk_prob": False,
        "hc_count": 3,
        "hc_lowrank": 10,
        "indexer_n_heads": 1,  # Half of its scores tie at zero.
        "indexer_head_dim": 20,
        "indexer_budget": 16,
        "indexer_compress_ratio": 8,
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 60,
        "ple_conv_kernel_size": 6,  # It reaches back further than a page.
        "ngram_size": 4,
        "eos_token_id": [5, 2],
        "seed": 7,
    },
)


def load(folder):
    """Return transformers' model, in which the lowest index wins a tie among the pools."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    modeling = sys.modules[type(model).__module__]
    stable = partial(modeling.select_topk_indices, deterministic=True)
    model.forward = mock.patch.object(modeling, "select_topk_indices", stable)(model.forward)
    return model


def write_gguf(path, folder, type_of=lambda name: Type.Q8_0, keep=lambda name: True):
    return qwen_hybrid.write_gguf(path, folder, type_of, keep, qwen_hybrid.FUSED, _own_part)


def _own_part(writer, config, stored):
    """Describe what Qwen3.5 lacks, and take its tensors out of `stored`."""
    names = [name for name in stored if any(part in name for part in _OWN_MODULES)]
    own = {_renamed(name, config): stored.pop(name).numpy() for name in names}
    last, layer = config.num_hidden_layers, config.ple_layer_ids[0] - 1
    pools = [config.indexer_compress_ratio * (kind != LINEAR) for kind in config.layer_types]
    ngrams = f"blk.{layer}.ple_ple_embedding."
    numbers = {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
    }
    lists = {
        "attention.compress_ratios": pools,
        "ple.layers": [layer],
        "ple.layer_multipliers": own.pop(f"{ngrams}layer_multipliers").tolist(),
        "ple.head_offsets": own.pop(f"{ngrams}ngram_heads_offsets").tolist(),
        "ple.head_vocab_sizes": own.pop(f"{ngrams}ngram_heads_vocab_sizes").tolist(),
    }
    for key, number in numbers.items():
        writer.add_uint32(f"{writer.arch}.{key}", number)
    for key, values in lists.items():
        writer.add_key_value(f"{writer.arch}.{key}", values, Value.ARRAY, Value.UINT64)

    shards = [f"{ngrams}ngram_embedding.shard_{n}.weight" for n in range(config.split_ngram_parts)]
    tensors = {"per_layer_token_embd.weight": np.vstack([own.pop(name) for name in shards])}
    if halves := [own.pop(name) for name in sorted(own) if name.startswith("mtp.fc_")]:
        tensors[f"blk.{last}.nextn.eh_proj.weight"] = np.hstack(halves)
    for name, values in own.items():
        if "index_qk" in name:
            parts = np.split(values, [-config.indexer_head_dim])
            tensors |= {name.replace("index_qk", n): p for n, p in zip("qk", parts, strict=True)}
        elif (inject := name.replace("_down", "_inject")) != name and inject in own:
            tensors[name.replace("_down", "_down_inject")] = np.vstack([values, own[inject]])
        elif "_inject" not in name:
            tensors[name] = values.squeeze() + ("norm" in name)
    return tensors


def _renamed(name, config):
    name = name.replace("language_model.", "")
    for pattern, own in _GGUF_NAMES.items():
        name = re.sub(pattern, own.format(last=config.num_hidden_layers), name)
    return name
