"""Folders with MLA and an MTP layer. transformers has the parts, which are joined as in vLLM."""

import json
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from safetensors.torch import load_file

from tests.support.heads import parts
from tests.support.heads.mtp import DRAFTS
from tests.support.modern import glm5_next, latent
from tests.support.modern.qwen_hybrid import replace_tensors

# Of these, each family takes what it has: the layer has experts, and its own indexer.
ONE_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"],
    "indexer_types": ["full"],
}


def write(folder, _, *, case):
    """Always with a new target. The layer and its last norm are those of a model of one layer."""
    kind = {"layer_types": [glm5_next.MLA]} if case.startswith("glm5_next") else {}
    body = latent.CASES[case].write(folder / "one layer", **ONE_LAYER | kind)
    folder = latent.CASES[case].write(folder / "target")
    target = latent.load(folder)
    config = target.config.get_text_config()
    model = LatentMtp(latent.load(body), config)

    stored = load_file(folder / "model.safetensors")
    stem = next(name for name in stored if "embed_tokens" in name).partition("embed_tokens")[0]
    added = {
        name.removeprefix(f"{stem}layers.0."): tensor
        for name, tensor in load_file(body / "model.safetensors").items()
        if name.startswith(f"{stem}layers.0.") and ".hc_" not in name
    }
    added |= model.joint.state_dict() | {"shared_head.norm.weight": model.body.norm.weight.data}
    prefix = f"{stem}layers.{config.num_hidden_layers}."
    replace_tensors(folder, stored | {prefix + name: tensor for name, tensor in added.items()})
    fields = json.loads((folder / "config.json").read_text())
    fields.get("text_config", fields)["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(fields))
    return parts.Head(folder, folder, DRAFTS, partial(_logits, model, target))


class LatentMtp:
    def __init__(self, one_layer, config):
        one_layer.set_attn_implementation("eager")
        self.body = latent.with_stable_ties(one_layer.get_decoder())
        self.modeling = import_module(type(self.body).__module__)
        self.is_sparse = hasattr(self.modeling, "build_attention_mask_from_topk")
        width, [layer] = config.hidden_size, self.body.layers
        norms = {name: torch.nn.RMSNorm(width, config.rms_norm_eps) for name in ("enorm", "hnorm")}
        joint = norms | {"eh_proj": torch.nn.Linear(2 * width, width, bias=False)}
        self.joint = parts.randomise(torch.nn.ModuleDict(joint))
        if hasattr(layer, "attn_hc"):
            layer.attn_hc.forward = layer.ffn_hc.forward = _plain_residual

    def __call__(self, embeddings, states):
        """Row i pairs token i with state i - 1. No row attends to row 0, which vLLM does not have.

        It is kept only where there is an indexer, in which it takes a place.
        """
        states = torch.cat([torch.zeros_like(states[:, :1]), states], dim=1)
        both = [self.joint.enorm(embeddings), self.joint.hnorm(states)]
        x = self.joint.eh_proj(torch.cat(both, dim=-1))
        with self._hiding_row_0() if self.is_sparse else nullcontext():
            return self.body(inputs_embeds=x if self.is_sparse else x[:, 1:]).last_hidden_state

    def _hiding_row_0(self):
        build = self.modeling.build_attention_mask_from_topk

        def masked(*arguments, **keywords):
            mask = build(*arguments, **keywords)
            mask[..., 1:, 0] = -torch.inf
            return mask

        return mock.patch.object(self.modeling, "build_attention_mask_from_topk", masked)


def _plain_residual(streams):
    """Stand in for a hyper-connection, so that the streams all stay the one residual."""
    *rows, count, _ = streams.shape
    return torch.ones(*rows, count), torch.eye(count).expand(*rows, -1, -1), streams[:, :, 0]


def _logits(model, target, tokens, drafts):
    states = parts.hidden_states(target, tokens[:-1])[-1]
    for count in range(len(drafts)):
        embeddings = target.get_input_embeddings()(torch.tensor([tokens + drafts[:count]]))
        states = torch.cat([states, model(embeddings, states)[:, -1:]], dim=1)
    return target.lm_head(states[0, -len(drafts) :])
