"""Random LoRA adapters, written by peft, and their GGUF twins."""

import json
import warnings

import gguf
import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file

from tests.support import gguf_files
from tests.support.modern import qwen_hybrid

ARCHITECTURES = gguf_files.ARCHITECTURES | {
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_next": gguf.MODEL_ARCH.QWEN3NEXT,
    "glm4": gguf.MODEL_ARCH.GLM4,
}


def _base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_adapter(folder, base, seed=1, size=0.05, save=(), **config):
    """B starts as zeros, so it is made random."""
    torch.manual_seed(seed)
    config = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_base(base), peft.LoraConfig(task_type="CAUSAL_LM", **config))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=size)
        model.save_pretrained(folder, **dict(save))
    return folder


def peft_logits(base, scales, tokens):
    """`scales` maps the folders of the adapters, which all apply at once, to their scales."""
    model, names = _base(base), [f"a{number}" for number in range(len(scales))]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.PeftModel.from_pretrained(model, next(iter(scales)), names[0])
        for name, folder in zip(names[1:], list(scales)[1:], strict=True):
            model.load_adapter(folder, name)
        model.base_model.set_adapter(names)
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                for name, scale in zip(names, scales.values(), strict=True):
                    layer.set_scale(name, scale)
        return model.eval()(torch.tensor([tokens])).logits[0].numpy()


def write_gguf_adapter(path, folder, base, edit=lambda writer: None):
    """Each B is reordered as the base's matrix would be, and an A where the inputs are."""
    config = transformers.AutoConfig.from_pretrained(base).get_text_config()
    kind = ARCHITECTURES[config.model_type]
    is_tiled = kind == gguf.MODEL_ARCH.QWEN35
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[kind])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    stored = load_file(folder / "adapter_model.safetensors")
    for source in (key for key in stored if "lora_A" in key):
        a, b = stored[source], stored[source.replace("lora_A", "lora_B")]
        module = source.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        name = names.get_name(module) + ".weight"
        if kind in gguf_files.INTERLEAVED and name.endswith(("attn_q.weight", "attn_k.weight")):
            b = gguf_files.interleave(b, config)
        elif is_tiled and "ssm_out" in name:
            a = qwen_hybrid._tiled(name, a, config)
        elif is_tiled and "linear_attn" in module:
            b = qwen_hybrid._tiled(name, b, config)
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(a))
        writer.add_tensor(f"{name}.lora_b", np.ascontiguousarray(b))
    edit(writer)
    gguf_files.finish(writer)
    return path
