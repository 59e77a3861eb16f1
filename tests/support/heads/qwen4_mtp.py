"""A Qwen3.8-Flash-Next folder with the MTP layer that its published checkpoint carries."""

import copy
from functools import partial

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayerHC
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from tests.support.heads import parts
from tests.support.heads.mtp import DRAFTS
from tests.support.modern import qwen4, qwen_hybrid

_PUBLISHED_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
}


def write(folder, target_folder):
    """Always with a new target. The layer's indexer has a budget that no test's text passes."""
    target = qwen4.load(qwen4.CASES["qwen4_exp"].write(folder))
    config = copy.deepcopy(target.config)
    config.indexer_budget, config._attn_implementation = 128, "eager"
    kinds = "DecoderLayer", "RMSNorm", "GatedResidual"
    classes = (getattr(modeling, f"Qwen4ExpText{kind}") for kind in kinds)
    layer = parts.randomise(MtpLayerHC(config, *classes, layer_idx=0)).eval()
    added = {}
    for name, tensor in layer.state_dict().items():
        module, _, rest = name.partition(".")
        tensor -= float("norm" in name)  # its gain is one more
        added[f"mtp.{_PUBLISHED_NAMES.get(module, module)}.{rest}"] = tensor
    stored = load_file(folder / "model.safetensors")
    qwen_hybrid.replace_tensors(folder, stored | qwen_hybrid.with_each_expert_apart(added))
    return parts.Head(folder, folder, DRAFTS, partial(_logits, layer, target))


def _logits(layer, target, tokens, drafts):
    body, unmixed = target.model, []
    mixers = body.hyper_connection_mixer, layer.hyper_connection_mixer
    hooks = [each.register_forward_pre_hook(lambda _, x: unmixed.extend(x)) for each in mixers]
    target(torch.tensor([tokens[:-1]]))
    streams = unmixed.pop()
    for count in range(len(drafts)):
        embeddings = body.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        rope = body.rotary_emb(embeddings, torch.arange(streams.shape[1]).expand(3, 1, -1))
        mask = modeling.create_compression_mask(
            config=layer.config, inputs_embeds=embeddings, attention_mask=None, cache=None
        )
        mixed = layer(embeddings, streams, rope, mask, None, None)
        streams = torch.cat([streams, unmixed.pop()[:, -1:]], dim=1)
    for hook in hooks:
        hook.remove()
    return target.lm_head(mixed[0, -len(drafts) :])
