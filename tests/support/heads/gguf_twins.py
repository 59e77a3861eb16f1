"""Converts a head as llama.cpp does. The gguf package has no names yet for EAGLE-3 or DFlash."""

import json

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support import gguf_files
from tests.support.modern import latent_gguf, qwen4, qwen_hybrid

NAMES = {
    "fc.weight": "fc.weight",
    "embed_tokens.weight": "token_embd.weight",
    "lm_head.weight": "output.weight",
    "norm.weight": "output_norm.weight",
    "input_norm.weight": "enc.output_norm.weight",
    "hidden_norm.weight": "enc.output_norm.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
}
# Those of a layer's tensors that Qwen3 lacks.
LAYER_NAMES = {
    "hidden_norm.weight": "attn_norm_2.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}
DFLASH_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
DFLASH_SCALES = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write_twin(path, head):
    """In float32. The twin of an MTP head is the whole model."""
    if head.path == head.target:
        return _write_model(path, head.path)
    fields = json.loads((head.path / "config.json").read_text())
    config = transformers.AutoConfig.for_model(**fields.get("transformer_layer_config", fields))
    target = transformers.AutoConfig.from_pretrained(head.target)
    is_dflash = "dflash_config" in fields
    writer = gguf.GGUFWriter(path, "dflash" if is_dflash else "eagle3")
    gguf_files.add_fields(writer, config)
    writer.add_value_length(config.head_dim)
    gguf_files.add_tokenizer(writer, head.target, target)
    if is_dflash:
        _describe_dflash(writer, config, fields | fields["dflash_config"])
    else:
        _describe_eagle3(writer, config, fields, target)

    for source, values in _read_tensors(head.path).items():
        if source == "d2t":
            writer.add_tensor(source, values + np.arange(len(values)))
        elif source != "t2d":
            if not is_dflash and source.endswith(("q_proj.weight", "k_proj.weight")):
                values = gguf_files.interleave(values, config)
            writer.add_tensor(_name(source, config), values)
    gguf_files.finish(writer)
    return path


def write_mtp_alone(path, head):
    """As with the converter's `--mtp`: all of the model's keys, but none of its own layers."""
    count = transformers.AutoConfig.from_pretrained(head.path).get_text_config().num_hidden_layers
    dropped = tuple(f"blk.{index}." for index in range(count))
    return _write_model(path, head.path, keep=lambda name: not name.startswith(dropped))


def _write_model(path, folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config.get_text_config(), "kv_lora_rank"):
        write = latent_gguf.write_gguf
    elif config.model_type.startswith("qwen4"):
        write = qwen4.write_gguf
    else:
        is_hybrid = config.model_type.startswith(("qwen3_5", "qwen3_next"))
        write = qwen_hybrid.write_gguf if is_hybrid else gguf_files.write_gguf
    return write(path, folder, lambda name: Type.F32, **options)


def _describe_dflash(writer, config, settings):
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_mask_token_id(settings["mask_token_id"])
    writer.add_uint32("dflash.block_size", settings.get("block_size", 16))
    writer.add_array("dflash.target_layers", [i + 1 for i in settings["target_layer_ids"]])
    for name in DFLASH_SIZES:
        if name in settings:
            writer.add_uint32(f"dflash.{name}", settings[name])
    for name, key in DFLASH_SCALES.items():
        if name in settings:
            writer.add_float32(f"dflash.{key}", settings[name])
    if config.sliding_window:
        writer.add_sliding_window(config.sliding_window)
        pattern = [kind == "sliding_attention" for kind in config.layer_types]
        writer.add_array("dflash.attention.sliding_window_pattern", pattern)
    if "is_causal" in settings:
        writer.add_causal_attention(settings["is_causal"])


def _describe_eagle3(writer, config, fields, target):
    gguf_files.add_rope(writer, config, config.rope_parameters)
    writer.add_vocab_size(config.vocab_size)
    depth = target.num_hidden_layers
    aux_layers = fields.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
    writer.add_array("eagle3.target_layers", aux_layers)
    writer.add_uint32("eagle3.target_hidden_size", target.hidden_size)
    for name in ("norm_before_residual", "norm_before_fc"):
        writer.add_bool(f"eagle3.{name}", fields.get(name, False))


def _read_tensors(folder):
    pickled = folder / "pytorch_model.bin"
    stored = torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
    return {name.replace("midlayer.", "layers.0."): each.numpy() for name, each in stored.items()}


def _name(source, config):
    if source in NAMES:
        return NAMES[source]
    _, index, rest = source.split(".", 2)
    if rest in LAYER_NAMES:
        return f"blk.{index}.{LAYER_NAMES[rest]}"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    return names.get_name(f"model.{source}", (".weight", ".bias"))
