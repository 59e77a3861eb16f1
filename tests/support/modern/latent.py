"""Tiny checkpoints of the families with latent attention."""

import json
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.families import rope
from tests.support.modern import glm5_next, latent_gguf
from tests.support.modern.qwen_hybrid import replace_tensors

# Four ranks can share out the heads, and the widths hold whole blocks of quantized weights.
SHAPE = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-2,  # The two inner norms do not take it.
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
GROUPS = {"n_group": 4, "topk_group": 2}
INDEXER = {"index_n_heads": 3, "index_head_dim": 32, "index_topk": 12}
YARN = rope("yarn", factor=8.0, beta_fast=4.0, mscale=0.7, mscale_all_dim=0.7)
FULL, SHARED = "full", "shared"


@dataclass(frozen=True)
class Case:
    """`published` has the keys that only published configs have, or have otherwise."""

    built_as: str
    fields: dict
    published: dict = field(default_factory=dict)

    @property
    def family(self):
        return self.published.get("model_type", self.built_as)

    def write(self, folder, dtype=torch.float32, **changes):
        fields = SHAPE | self.fields | changes
        checkpoints.write_folder(folder, family=self.built_as, dtype=dtype, **fields)
        checkpoints.edit_json(folder / "config.json", **self.published)
        return _as_kimi_k25(folder) if self.family == "kimi_k25" else folder

    def write_gguf(self, *arguments, **options):
        return latent_gguf.write_gguf(*arguments, **options)

    def oracle(self, folder, tokens):
        with torch.no_grad():
            return load(folder)(torch.tensor([tokens])).logits[0].numpy()


CASES = glm5_next.CASES | {
    "deepseek_v2": Case(
        "deepseek_v2",
        YARN | GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0},
    ),
    "deepseek_v2, lite": Case("deepseek_v2", {"q_lora_rank": None}, {"scoring_func": "softmax"}),
    "deepseek_v3": Case("deepseek_v3", YARN | GROUPS, {"scoring_func": "sigmoid"}),
    "kimi_k25": Case("deepseek_v3", {"n_group": 1, "topk_group": 1}, {"model_type": "kimi_k25"}),
    "glm4_moe_lite, in odd sizes": Case(
        "glm4_moe_lite",
        {
            "hidden_size": 72,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "q_lora_rank": 20,
            "kv_lora_rank": 40,
            "qk_nope_head_dim": 24,
            "qk_rope_head_dim": 6,
            "v_head_dim": 10,
        },
    ),
    "deepseek_v32": Case("deepseek_v32", YARN | GROUPS | INDEXER, {"scoring_func": "sigmoid"}),
    "glm_moe_dsa": Case(
        "glm_moe_dsa",
        INDEXER | {"num_hidden_layers": 4, "indexer_types": [FULL, SHARED, FULL, SHARED]},
        {"head_dim": 32},
    ),
}


def load(folder):
    """Return transformers' model, in which the lowest position wins a tie in the indexer."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if kind == "glm5_next":
        return glm5_next.load(folder)
    whole = transformers.AutoModelForImageTextToText if kind == "kimi_k25" else None
    model = (whole or transformers.AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32
    )
    return with_stable_ties(model)


def with_stable_ties(module):
    modeling = import_module(type(module).__module__)
    if select := getattr(modeling, "select_topk_indices", None):
        stable = partial(select, deterministic=True)
        module.forward = mock.patch.object(modeling, "select_topk_indices", stable)(module.forward)
    return module


def _as_kimi_k25(folder):
    """Nest the text model beside a vision tower, of which only one tensor is there."""
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision | {"num_attention_heads": 2},
        "projection_hidden_size": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(folder / "model.safetensors")
    tensors = {f"language_model.{name}": each for name, each in stored.items()}
    replace_tensors(folder, tensors | {"mm_projector.pre_norm.weight": torch.ones(8)})
    return folder
