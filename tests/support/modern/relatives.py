"""Tiny checkpoints of Mistral 3, Qwen3-VL, the dense GLM-4 and Gemma 2, as they are published."""

from dataclasses import dataclass

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support import checkpoints, gguf_files
from tests.support.families import QWEN3_MOE, rope
from tests.support.modern.qwen_hybrid import replace_tensors, with_each_expert_apart

ARCHITECTURES = {
    "mistral3": gguf.MODEL_ARCH.MISTRAL3,
    "qwen3_vl": gguf.MODEL_ARCH.QWEN3VL,
    "qwen3_vl_moe": gguf.MODEL_ARCH.QWEN3VLMOE,
    "glm4": gguf.MODEL_ARCH.GLM4,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
}
_SIZES = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_PIXTRAL = _SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_QWEN_VIT = _SIZES | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4}
_THREE_AXES = {
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_GROWING_QUERIES = rope(
    "yarn",
    factor=32.0,
    original_max_position_embeddings=16,
    mscale=1.0,
    mscale_all_dim=0.7,
    llama_4_scaling_beta=0.4,
)


@dataclass(frozen=True)
class Case:
    """With a `vision` config, the `fields` are those of the text's."""

    family: str
    fields: dict
    vision: dict | None = None
    tied: bool = False

    def write(self, folder, **changes):
        if not self.vision:
            return checkpoints.write_folder(folder, family=self.family, **self.fields | changes)
        torch.manual_seed(0)
        text = checkpoints.SHAPE | self.fields | changes | {"pad_token_id": None}
        config = transformers.AutoConfig.for_model(
            self.family, text_config=text, vision_config=self.vision, tie_word_embeddings=self.tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.state_dict().values():
            weight.normal_(*(1, 0.2) if weight.ndim == 1 else (0, 0.1))
        model.save_pretrained(folder)
        stacks = {n: t.mT.contiguous() for n, t in model.state_dict().items() if ".experts." in n}
        replace_tensors(folder, load_file(folder / "model.safetensors") | stacks)
        return checkpoints.add_tokenizer(folder)

    def load(self, folder):
        """Only eager attention caps its scores."""
        auto = "AutoModelForImageTextToText" if self.vision else "AutoModelForCausalLM"
        return getattr(transformers, auto).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def oracle(self, folder, tokens):
        with torch.no_grad():
            return self.load(folder)(torch.tensor([tokens])).logits[0].numpy()

    def write_gguf(self, path, folder, type_of=lambda name: Type.Q8_0):
        model, architecture = self.load(folder), ARCHITECTURES[self.family]
        config = model.config.get_text_config()
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
        _describe(writer, config)
        gguf_files.add_tokenizer(writer, folder, config)
        stored = {
            name.replace("language_model.", ""): each.numpy()
            for name, each in with_each_expert_apart(model.state_dict()).items()
            if not any(part in name for part in ("vision", "visual", "multi_modal"))
            and not (name == "lm_head.weight" and model.config.tie_word_embeddings)
        }
        for name, values in _converted(stored, config, architecture):
            kind = Type.F32 if values.ndim == 1 or "gate_inp" in name else Type[type_of(name).name]
            writer.add_tensor(name, gguf_files._encode(name, values, kind), raw_dtype=kind)
        gguf_files.finish(writer)
        return path


CASES = {
    "mistral3": Case("mistral3", {"model_type": "mistral", "sliding_window": None}, _PIXTRAL),
    "mistral3 around ministral3": Case(
        "mistral3",
        {"model_type": "ministral3", "head_dim": 48} | _GROWING_QUERIES,
        _PIXTRAL,
        tied=True,
    ),
    "qwen3_vl": Case("qwen3_vl", _THREE_AXES, _QWEN_VIT),
    "qwen3_vl_moe": Case(
        "qwen3_vl_moe", _THREE_AXES | QWEN3_MOE | {"moe_intermediate_size": 96}, _QWEN_VIT
    ),
    "glm4": Case("glm4", {"head_dim": 40}),
    "gemma2": Case(
        "gemma2",
        {
            "head_dim": 48,
            "query_pre_attn_scalar": 48,
            "sliding_window": 9,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 3.0,
        },
    ),
}


def _describe(writer, config):
    gguf_files.add_fields(writer, config)
    if config.model_type == "gemma2":
        writer.add_sliding_window(config.sliding_window)
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
        return
    gguf_files.add_rope(writer, config, stated := config.rope_parameters)
    if "mrope_section" in stated:
        writer.add_rope_dimension_sections([*stated["mrope_section"], 0])
    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(stated["mscale_all_dim"])
        writer.add_attn_temperature_scale(stated["llama_4_scaling_beta"])


def _converted(stored, config, architecture):
    for name, values in gguf_files._tensors(stored, config, architecture).items():
        if architecture == gguf.MODEL_ARCH.MISTRAL3 and name.split(".")[-2] in ("attn_q", "attn_k"):
            values = gguf_files.interleave(values, config)
        is_offset = architecture == gguf.MODEL_ARCH.GEMMA2 and name.endswith("norm.weight")
        yield name, values + is_offset
