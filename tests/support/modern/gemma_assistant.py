"""Tiny assistants for the Gemma 4 checkpoints, and what transformers drafts with them."""

import shutil
from functools import cache
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.generation import candidate_generator

from tests.support.checkpoints import SHAPE
from tests.support.heads.parts import Head, load_target
from tests.support.modern.gemma import FULL, GEMMA_4, SLIDING, with_lively_scales

MOST_DRAFTS = 4
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 40, "centroid_intermediate_top_k": 6}
_OWN_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}
_AS_THE_TARGET = ("sliding_window", "attention_k_eq_v", "num_global_key_value_heads")


def write_assistant(folder, case, target_folder, **fields):
    """For the target of that case, whose tokenizer it takes."""
    torch.manual_seed(1)
    same = {name: case.fields[name] for name in _AS_THE_TARGET if name in case.fields}
    text = SHAPE | GEMMA_4 | _OWN_SHAPE | same | {"model_type": "gemma4_text"}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=SHAPE["hidden_size"], **fields
    )
    model = transformers.Gemma4AssistantForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter)
        if model.masked_embedding:
            model.masked_embedding.token_ordering.copy_(torch.randperm(SHAPE["vocab_size"]))
    model.save_pretrained(folder)
    weights = folder / "model.safetensors"
    save_file(with_lively_scales(load_file(weights), "gemma4"), weights, {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(target_folder / name, folder)
    return Head(folder, target_folder, MOST_DRAFTS, _oracle(folder, target_folder))


def _oracle(folder, target_folder):
    @cache
    def models():
        return load_target(target_folder), load_target(folder)

    def oracle(tokens, drafts):
        target, assistant = models()
        assistant.generation_config.num_assistant_tokens = len(drafts)
        # The generator embeds its own draft token, and gets the embedding of ours instead.
        embed, inputs = target.get_input_embeddings(), iter([tokens[-1], *drafts])
        generator = candidate_generator.SinglePositionMultiTokenCandidateGenerator(
            assistant,
            lambda _: embed(torch.tensor([[next(inputs)]])),
            transformers.GenerationConfig(max_length=512),
        )
        seen = _seen_by(target, tokens[:-1])
        _, [logits] = generator.get_candidates(torch.tensor([tokens]), {}, seen, False, 0)
        if not assistant.config.use_ordered_embeddings:
            return logits
        # For the tokens of the other clusters, it repeats a logit that is below the rest.
        return logits.where(logits > logits.amin(1, keepdim=True), -torch.inf)

    return oracle


def _seen_by(target, tokens):
    seen = target(torch.tensor([tokens]), output_hidden_states=True, return_shared_kv_states=True)
    window, shared = target.config.get_text_config().sliding_window, seen.shared_kv_states
    # As its cache hands them over after a step of one token.
    windowed = tuple(each[:, :, -window:] for each in shared[SLIDING])
    return SimpleNamespace(
        hidden_states=seen.hidden_states, shared_kv_states={FULL: shared[FULL], SLIDING: windowed}
    )
