"""EAGLE-3 heads, in their authors' layout and in that of speculators."""

import json
import warnings
from functools import partial

import torch

from tests.support.heads import parts
from tests.support.heads.references import resolve_target_layer_ids

# A chain has no limit of its own. This is the length that a speculators config proposes.
DRAFTS = 5


def write_speculators(
    folder, target_folder, *, family="llama", layer=None, has_embedding=True, **fields
):
    """The head's own embedding, if it has one, is unlike the target's."""
    target = parts.load_target(target_folder)
    config = parts.layer_config(family, target, **({"num_hidden_layers": 1} | (layer or {})))
    model = parts.speculator("eagle3", target, config, DRAFTS, **fields)
    tensors = model.state_dict()
    if not has_embedding:
        del tensors["embed_tokens.weight"]
    model.save_pretrained(folder, state_dict=tensors)
    with warnings.catch_warnings(action="ignore"):  # that the auxiliary layers are the default ones
        model = parts.load_speculator(folder)
    if not has_embedding:  # speculators means to take the target's, but leaves it blank
        model.embed_tokens = target.get_input_embeddings()
    oracle = partial(_logits, model, target, model.target_layer_ids)
    return parts.Head(folder, target_folder, DRAFTS, oracle)


def write_original(folder, target_folder, *, draft_vocab_size):
    """The config is as old as the authors' own, and only one key tells it from a small Llama's."""
    target = parts.load_target(target_folder)
    config = parts.layer_config("llama", target, num_hidden_layers=1, head_dim=None)
    model = parts.speculator("eagle3", target, config, DRAFTS, draft_vocab_size=draft_vocab_size)
    model.embed_tokens = target.get_input_embeddings()
    tensors = {
        name.replace("layers.0.", "midlayer."): tensor
        for name, tensor in model.state_dict().items()
        if not name.startswith(("embed_tokens.", "verifier_"))
    }
    fields = config.to_diff_dict()
    del fields["head_dim"]
    fields["rope_theta"] = fields.pop("rope_parameters")["rope_theta"]
    fields |= {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": draft_vocab_size}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
    torch.save(tensors, folder / "pytorch_model.bin")
    with warnings.catch_warnings(action="ignore"):
        aux_layers = resolve_target_layer_ids(None, target_folder)
    return parts.Head(
        folder, target_folder, DRAFTS, partial(_logits, model.eval(), target, aux_layers)
    )


def _logits(model, target, aux_layers, tokens, drafts):
    # This is a training pass. At step j, each row is fed the token that lies j further on.
    ids = torch.tensor([tokens[1:] + drafts[:-1]])
    context = parts.features(target, tokens[:-1], aux_layers)
    anchor, rows = len(tokens) - 2, []
    hook = model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out[0, anchor]))
    # transformers has renamed the keyword by which speculators passes its cache.
    with hook, warnings.catch_warnings(action="ignore", category=FutureWarning):
        model(
            hidden_states=torch.nn.functional.pad(context, (0, 0, 0, len(drafts) - 1)),
            input_ids=ids,
            document_ids=torch.zeros_like(ids),
            ttt_steps=len(drafts),
        )
    return parts.over_target_vocabulary(model, torch.stack(rows))
