"""Tiny GLM-5.3-Flash checkpoints, whose indexer chooses among a few dozen positions."""

import json
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import transformers
from transformers.models.glm5_next import modeling_glm5_next as modeling

from tests.support import checkpoints
from tests.support.modern import latent_gguf

KDA, MLA = "linear_attention", "indexed_attention"
# Four ranks can share out the heads, and the widths hold whole blocks of quantized weights.
SHAPE = checkpoints.SHAPE | {
    "num_hidden_layers": 4,
    "layer_types": [KDA, MLA, KDA, MLA],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "num_key_value_heads": 4,
    "pad_token_id": None,
    "swiglu_limit": 1.5,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "linear_num_heads": 4,
    "linear_head_dim": 32,
    "linear_lower_bound": -3.0,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "index_n_heads": 3,
    "index_head_dim": 32,
    "index_topk": 16,
    "index_kpool": 4,
}
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "num_heads": 2,
    "intermediate_size": 8,
    "out_hidden_size": 8,
    "projection_intermediate_size": 8,
    "patch_size": 2,
}
# Each weight's mean and deviation. As transformers makes them, many are all zeros or all ones.
SPECIAL_WEIGHTS = {
    "A_log": (0, 0.4),
    "dt_bias": (-3, 1),  # or the state would be forgotten within a token or two
    "conv1d.weight": (0, 0.5),
    "hc.fn": (0, 0.04),
    "hc.base": (0, 1),
    "hc.scale": (1, 0.3),
    "compress_ape": (0, 1),
    "compress_gate": (0, 0.1),
    "correction_bias": (0, 0.2),
}


@dataclass(frozen=True)
class Case:
    """With `is_published`, the config has the published keys."""

    fields: dict
    is_published: bool = False
    family = "glm5_next"

    def write(self, folder, dtype=torch.float32, **changes):
        torch.manual_seed(0)
        text = SHAPE | self.fields | changes
        config = transformers.Glm5NextConfig(text_config=text, vision_config=VISION)
        model = transformers.Glm5NextForConditionalGeneration(config)
        for name, weight in model.state_dict().items():
            if special := [each for end, each in SPECIAL_WEIGHTS.items() if name.endswith(end)]:
                weight.normal_(*special[0])
            elif weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(0, 0.1)
        model.to(dtype).save_pretrained(folder)
        if self.is_published:
            _as_published(folder)
        return checkpoints.add_tokenizer(folder)

    def write_gguf(self, *arguments, **options):
        return latent_gguf.write_gguf(*arguments, **options)

    def oracle(self, folder, tokens):
        with torch.no_grad():
            return load(folder)(torch.tensor([tokens])).logits[0].numpy()


CASES = {
    "glm5_next": Case({}, is_published=True),
    "glm5_next, in odd sizes": Case(
        {
            "hidden_size": 72,
            "num_hidden_layers": 3,
            "layer_types": [MLA, MLA, KDA],
            "indexer_types": ["full", "shared", "full"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "linear_num_heads": 3,
            "linear_head_dim": 12,
            "linear_conv_kernel_dim": 3,
            "q_lora_rank": 20,
            "kv_lora_rank": 40,
            "qk_nope_head_dim": 24,
            "v_head_dim": 10,
            "index_n_heads": 1,  # Half of its scores tie at zero.
            "index_head_dim": 20,
            "index_topk": 6,
            "index_kpool": 2,
            "hc_mult": 3,
            "hc_eps": 0.1,  # or a wrong place for it would go unnoticed
            "hc_sinkhorn_iters": 2,
        }
    ),
}


def load(folder):
    """Return transformers' model, in which the lowest index wins a tie among the pools."""
    model = transformers.Glm5NextForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    )
    stable = partial(modeling.select_topk_indices, deterministic=True)
    model.forward = mock.patch.object(modeling, "select_topk_indices", stable)(model.forward)
    return model


def _as_published(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    renamed = latent_gguf.PUBLISHED_KDA_KEYS.items()
    text["linear_attn_config"] = {new: text.pop(old) for old, new in renamed}
    kinds = text["layer_types"]
    text["layer_types"] = ["deepseek_sparse_attention" if each == MLA else each for each in kinds]
    text["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
