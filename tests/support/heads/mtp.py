"""GLM-4-MoE and Qwen3.5 folders with the MTP layer that their published checkpoints carry."""

import copy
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
from tests.support.modern import qwen_hybrid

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


def write_qwen(folder, target_folder, *, case):
    """Always with a new target."""
    target = parts.load_target(qwen_hybrid.CASES[case].write(folder))
    model = parts.randomise(QwenMtp(target)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:  # its gain is one more
                parameter.normal_(std=0.3)
    added = {f"mtp.{name}": tensor for name, tensor in model.state_dict().items()}
    stored = load_file(folder / "model.safetensors")
    qwen_hybrid.replace_tensors(folder, stored | qwen_hybrid.with_each_expert_apart(added))
    return parts.Head(folder, folder, DRAFTS, partial(_qwen_logits, model, target))


class QwenMtp(torch.nn.Module):
    """transformers has the parts, but passes over the layer. They are joined as vLLM joins them."""

    def __init__(self, target):
        super().__init__()
        config, body = copy.deepcopy(target.config), target.model
        config.layer_types = [qwen_hybrid.FULL] * config.num_hidden_layers
        config._attn_implementation = "eager"
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(body.norm)(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([type(body.layers[0])(config, 0)])

    def forward(self, embeddings, states, rotary):
        both = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x, count = self.fc(torch.cat(both, dim=-1)), states.shape[1]
        axes = (3, 1) if hasattr(rotary, "mrope_section") else (1,)
        rope = rotary(x, torch.arange(count).expand(*axes, -1))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))


def _qwen_logits(model, target, tokens, drafts):
    states, body = parts.hidden_states(target, tokens[:-1])[-1], target.model
    for count in range(len(drafts)):
        embeddings = body.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        states = torch.cat([states, model(embeddings, states, body.rotary_emb)[:, -1:]], dim=1)
    return target.lm_head(states[0, -len(drafts) :])
