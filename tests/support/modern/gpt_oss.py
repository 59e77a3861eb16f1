"""Tiny gpt-oss checkpoints: with float experts, with MXFP4 as it is published, and as GGUF."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import edit_json, write_folder
from tests.support.gguf_files import add_fields, add_rope, add_tokenizer, finish

# As in the real model, no width is a multiple of 256, and the heads are wider than the residual.
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "sliding_window": 11,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@dataclass(frozen=True)
class Case:
    mxfp4: bool
    family = "gpt_oss"

    def write(self, folder):
        rope = YARN | {"truncate": False, "rope_theta": 150000.0}
        write_folder(folder, family=self.family, rope_parameters=rope, **SHAPE)
        tensors, random = {}, torch.Generator().manual_seed(0)
        for name, values in load_file(folder / "model.safetensors").items():
            if name.endswith("proj_bias"):
                tensors[name] = torch.randn(values.shape, generator=random)
                if "gate_up" in name:  # so that some pass the activation's cap, on either side
                    tensors[name][:, :32] *= 6
            elif name.endswith("_proj") and self.mxfp4:
                tensors |= _random_mxfp4(name, values.shape, random)
            else:
                tensors[name] = values
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        if self.mxfp4:
            edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
        return folder

    def write_gguf(self, path, folder, type_of=lambda name: Type.Q8_0):
        """MXFP4 experts stay as they are, whatever `type_of` says."""
        config, writer = _config(folder), gguf.GGUFWriter(path, "gpt-oss")
        add_fields(writer, config)
        add_rope(writer, config, config.rope_parameters)
        writer.add_sliding_window(config.sliding_window)
        writer.add_expert_feed_forward_length(config.intermediate_size)
        add_tokenizer(writer, folder, config)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, config.num_hidden_layers)
        for source, values in _as_converted(_floats(folder)):
            name = names.get_name(source, (".weight", ".bias"))
            if values.ndim == 1 or name.endswith((".bias", "gate_inp.weight")):
                kind = Type.F32
            else:
                kind = Type.MXFP4 if self.mxfp4 and "_exps" in name else Type[type_of(name).name]
            numbers = np.ascontiguousarray(values.numpy())
            writer.add_tensor(name, gguf.quantize(numbers, kind), raw_dtype=kind)
        finish(writer)
        return path

    def oracle(self, folder, tokens):
        model = transformers.AutoModelForCausalLM.from_config(_config(folder), dtype=torch.float32)
        model.load_state_dict(_floats(folder))
        with torch.no_grad():
            return model.eval()(torch.tensor([tokens])).logits[0].numpy()


CASES = {"gpt_oss": Case(mxfp4=False), "gpt_oss_mxfp4": Case(mxfp4=True)}


def _random_mxfp4(name, shape, random):
    experts, inputs, outputs = shape
    blocks = experts, outputs, inputs // 32
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, 16), generator=random, dtype=torch.uint8),
        f"{name}_scales": torch.randint(120, 124, blocks, generator=random, dtype=torch.uint8),
    }


def _config(folder):
    fields = json.loads((folder / "config.json").read_text())
    fields.pop("quantization_config", None)
    return transformers.GptOssConfig.from_dict(fields)


def _floats(folder):
    """With MXFP4 decoded by transformers."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        halves = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*halves, dtype=torch.float32)
    return tensors


def _as_converted(tensors):
    for name, values in tensors.items():
        if ".experts." not in name:
            yield name.replace("sinks", "sinks.weight"), values
            continue
        is_bias = name.endswith("_bias")
        source = name.replace("_bias", ".bias") if is_bias else f"{name}.weight"
        by_output = values if is_bias else values.mT
        if "gate_up" in name:
            yield source.replace("gate_up", "gate"), by_output[:, ::2]
            yield source.replace("gate_up", "up"), by_output[:, 1::2]
        else:
            yield source, by_output
