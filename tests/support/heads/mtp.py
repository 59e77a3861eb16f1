"""A GLM-4-MoE folder with the MTP layer that its published checkpoints carry."""

import shutil
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import edit_json, write_folder
from tests.support.families import GLM
from tests.support.heads import parts

# The layer is reused, so it has no limit of its own.
DRAFTS = 5


def write(folder, target_folder, *, has_copies=True):
    """Extends a copy of the target, or a new GLM if the target is of another family."""
    if transformers.AutoConfig.from_pretrained(target_folder).model_type == "glm4_moe":
        shutil.copytree(target_folder, folder, dirs_exist_ok=True)
    else:
        write_folder(folder, family="glm4_moe", **GLM)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    target = parts.load_target(folder)
    index = target.config.num_hidden_layers

    tensors = load_file(folder / "model.safetensors")
    added = _published_names(parts.randomise(MtpModel(target, 1).layers[0]))
    if has_copies:
        added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        added["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in added.items()}
    # The target's weights may be mapped from the old file, so that must not be written over.
    (folder / "model.safetensors").unlink()
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    # transformers looks for the layer only at the depths of the two published sizes.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{index}\..*"]
    oracle = partial(_logits, MtpModel.from_pretrained(target).eval(), target)
    return parts.Head(folder, folder, DRAFTS, oracle)


def _published_names(layer):
    layer.mtp_block.mlp.gate.e_score_correction_bias.normal_(std=0.2)
    tensors = {
        name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm."): tensor
        for name, tensor in layer.state_dict().items()
    }
    gates, ups = tensors.pop("mlp.experts.gate_up_proj").chunk(2, dim=1)
    stacks = {"gate": gates, "up": ups, "down": tensors.pop("mlp.experts.down_proj")}
    for part, stack in stacks.items():
        tensors |= {f"mlp.experts.{i}.{part}_proj.weight": each for i, each in enumerate(stack)}
    return tensors


def _logits(model, target, tokens, drafts):
    hidden = parts.hidden_states(target, tokens[:-1])[-1]
    cache, end, rows = MtpCache(), 1, []
    for fed in (tokens[1:], *([draft] for draft in drafts[:-1])):
        positions = torch.arange(end, end + len(fed))[None]
        end += len(fed)
        hidden = model.forward_layer(0, hidden, positions, cache, torch.tensor([fed]))[:, -1:]
        rows.append(model.shared_head(hidden)[0, 0])
    return torch.stack(rows)
