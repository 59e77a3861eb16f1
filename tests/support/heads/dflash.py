"""DFlash, DFlash2 and DSpark heads, in their authors' layout and in that of speculators."""

import re
from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import edit_json
from tests.support.heads import parts
from tests.support.heads.references import CandidateSelector, dflash
from tests.support.modern import glm5_next
from tests.weights.nvfp4_files import write_nvfp4

# The routed experts and the dense MLPs.
_PUBLISHED_IN_NVFP4 = re.compile(r"layers\.\d+\.mlp\.(experts\.\d+\.)?(gate|up|down)_proj$")


def write_original(folder, target_folder, *, settings, num_hidden_layers=2, **fields):
    """`settings` go into `dflash_config`, and make it DFlash2 if they size a selector."""
    target = parts.load_target(target_folder)
    kind = dflash.DFlash2DraftModel if "selector_rank" in settings else dflash.DFlashDraftModel
    config = parts.layer_config(
        "qwen3",
        target,
        architectures=[kind.__name__],
        num_hidden_layers=num_hidden_layers,
        num_target_layers=target.config.get_text_config().num_hidden_layers,
        dflash_config={"mask_token_id": parts.MASK_TOKEN} | settings,
        **fields,
    )
    config.save_pretrained(folder)
    tensors = _with_bare_codebooks(parts.randomise(kind(config)))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = kind.from_pretrained(folder)
    selector = _selector_of(model) if kind is dflash.DFlash2DraftModel else None
    oracle = partial(_original_logits, model, selector, target)
    return parts.Head(folder, target_folder, model.block_size - 1, oracle)


def write_for_glm5_next(folder, _, in_nvfp4=False, **options):
    """The head comes with a target of its own, which has several residual streams."""
    target = glm5_next.CASES["glm5_next"].write(folder / "target")
    head = write_original(folder / "head", target, **options)
    if not in_nvfp4:
        return head
    return replace(head, target=write_nvfp4(target, folder / "nvfp4", _PUBLISHED_IN_NVFP4.search))


def write_speculators(
    folder, target_folder, *, algorithm, block_size, layer=None, shortlist=None, **fields
):
    """With a `shortlist`, a DSpark head drafts only among so many of its best logits."""
    target = parts.load_target(target_folder)
    config = parts.layer_config("qwen3", target, **({"num_hidden_layers": 2} | (layer or {})))
    most_drafts = block_size if fields.get("sample_from_anchor") else block_size - 1
    fields |= {"block_size": block_size, "mask_token_id": parts.MASK_TOKEN}
    parts.speculator(algorithm, target, config, most_drafts, **fields).save_pretrained(folder)
    oracle = partial(_speculators_logits, parts.load_speculator(folder), shortlist, target)
    if shortlist:
        edit_json(folder / "config.json", dspark_draft_topk=shortlist)
    return parts.Head(folder, target_folder, most_drafts, oracle)


def _with_bare_codebooks(module):
    tensors = module.state_dict().items()
    return {name.replace("codebook.weight", "codebook"): tensor for name, tensor in tensors}


def _selector_of(model):
    """The authors' selector follows its own choices, and this one follows the given drafts."""
    own = model.candidate_selector
    rank, width = own.hidden_projection.weight.shape
    selector = CandidateSelector(
        vocab_size=model.config.vocab_size, hidden_size=width, rank=rank, top_k=own.top_k
    )
    selector.load_state_dict(_with_bare_codebooks(own))
    return selector


def _original_logits(model, selector, target, tokens, drafts):
    block = [tokens[-1]] + [model.mask_token_id] * (model.block_size - 1)
    scale = dflash._draft_value(model.config, "input_embedding_scale", 1.0)
    states = parts.hidden_states(target, tokens[:-1])
    hidden = model(
        position_ids=torch.arange(len(tokens) - 1 + len(block))[None],
        noise_embedding=dflash._raw_input_embeddings(target, torch.tensor([block]), scale),
        target_hidden=dflash.extract_context_feature(states, model.target_layer_ids),
    )[0, 1 : 1 + len(drafts)]
    logits = model.compute_logits(hidden, target.lm_head)
    return _selected(selector, logits, hidden, tokens, drafts) if selector else logits


def _speculators_logits(model, shortlist, target, tokens, drafts):
    # This is a training pass. It draws anchors from the loss mask, never near the text's end.
    anchor, padding = len(tokens) - 1, model.block_size
    ids = torch.tensor([tokens + [0] * padding])
    context = parts.features(target, tokens[:-1], model.target_layer_ids)
    hidden, logits, *_ = model._backbone_forward(
        hidden_states=torch.nn.functional.pad(context, (0, 0, 0, 1 + padding)),
        input_ids=ids,
        loss_mask=torch.arange(ids.shape[1])[None] == anchor,
        verifier_last_hidden_states=torch.zeros(*ids.shape, model.hidden_size),
        document_ids=torch.zeros_like(ids),
        max_anchors=1,
    )
    first = 0 if model.config.sample_from_anchor else 1
    hidden, logits = (rows[0, first : first + len(drafts)] for rows in (hidden, logits))
    if selector := getattr(model, "candidate_selector", None):
        return _selected(selector, logits, hidden, tokens, drafts)
    if shortlist:
        logits[logits < logits.topk(shortlist).values[:, -1:]] = -torch.inf
    if markov := getattr(model, "markov_head", None):
        previous = torch.tensor([[tokens[-1], *drafts[:-1]]])
        logits += markov.block_bias(prev_token_ids=previous, hidden_states=hidden[None])[0]
    return parts.over_target_vocabulary(model, logits)


def _selected(selector, logits, hidden, tokens, drafts):
    previous = torch.tensor([tokens[-1], *drafts[:-1]])
    candidates, scores = selector.select(logits, hidden, previous)
    return torch.full_like(logits, -torch.inf).scatter(1, candidates, scores)
