"""Gemma 4's assistant against transformers' candidate generator."""

import json
import shutil
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import ModelError, SamplingParams
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.models.heads.fit import HeadTarget
from outrider.models.heads.kinds import kind_of
from outrider.models.heads.registry import build_head, check_config
from outrider.models.registry import build_model
from outrider.weights.locate import open_checkpoint
from outrider.weights.tensor import TOKEN_ORDER
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json
from tests.support.heads.coaching import TOLERANCE, coaching, texts_of, worst_error
from tests.support.modern.gemma import CASES, write_gguf
from tests.support.modern.gemma_assistant import CLUSTERS, write_assistant
from tests.support.running import TORCH, essence, random_tokens, serving

SHARING, EXPERTS = "gemma4 with shared layers", "gemma4_text with experts"
PAIRS = {
    "clusters": (SHARING, CLUSTERS),
    "tied": (EXPERTS, {}),
    "untied": (EXPERTS, {"tie_word_embeddings": False}),
}
TOKENS, PAGES, DRAFTS = random_tokens(60), range(8), random_tokens(4, seed=1)


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    return cache(lambda case: CASES[case].write(tmp_path_factory.mktemp("gemma")))


@pytest.fixture(scope="module")
def head_named(tmp_path_factory, target_of):
    @cache
    def head_named(name):
        (case, fields), folder = PAIRS[name], tmp_path_factory.mktemp("assistant")
        return write_assistant(folder, CASES[case], target_of(case), **fields)

    return head_named


def built(path, target_folder):
    target = build_model(open_checkpoint(str(target_folder), check_config))
    checkpoint = open_checkpoint(str(path), check_config)
    return target, build_head(
        checkpoint, kind_of(checkpoint), HeadTarget("target", target.decoder, 300)
    )


@dataclass
class WithDraftExtend:
    decoder: object
    head: object

    def forward(self, ops):
        logits, states = self.decoder.forward_with_hidden_states(ops, self.head.aux_layers)
        self.head.draft_extend(ops, states)
        return logits


def reference_logits(path, target_folder, tokens):
    """Return the logits of each of the `DRAFTS`, given those before it."""
    target, assistant = built(path, target_folder)
    verifying = ReferenceRunner(WithDraftExtend(target.decoder, assistant.head), target.tensors)
    drafting = ReferenceRunner(assistant.head, {**target.tensors, **assistant.tensors})
    drafting._stored = verifying._stored
    anchor, logits = len(tokens) - 1, []
    # The last rows are rejected drafts, whose keys and values the head must not see.
    verifying.all_logits([Segment([*tokens[:-1], 7, 8, 9], 0, PAGES, 1)])
    for step, token in enumerate([tokens[-1], *DRAFTS[:-1]]):
        [row] = drafting.all_logits([Segment([token], anchor + step, PAGES, 1, anchor=anchor)])
        logits.append(assistant.readout.logits(row, token))
    return np.array(logits)


@pytest.mark.parametrize(
    ("name", "length"), [("clusters", 60), ("clusters", 4), ("tied", 60), ("untied", 19)]
)
def test_draft_logits_match_transformers(head_named, name, length, tmp_path):
    head, tokens = head_named(name), TOKENS[:length]
    expected = head.logits(tokens, DRAFTS)
    np.testing.assert_allclose(
        reference_logits(head.path, head.target, tokens), expected, atol=2e-4
    )

    # A GGUF file has no clusters, so every token has a logit.
    twin = write_gguf(tmp_path / "assistant.gguf", head.path, lambda name: WeightType.F32)
    from_gguf, named = reference_logits(twin, head.target, tokens), np.isfinite(expected)
    assert np.isfinite(from_gguf).all()
    np.testing.assert_allclose(from_gguf[named], expected[named], atol=2e-4)


@pytest.mark.parametrize(
    ("target", "fields", "text", "reason"),
    [
        (EXPERTS, {}, {}, "its full layers read 2 KV heads of 64, and the target's 1 KV heads of"),
        (SHARING, {}, {"head_dim": 16}, ": its windowed layers read 2 KV heads of 16, [^;]*; a h"),
        (SHARING, {"backbone_hidden_size": 96}, {}, "hidden size of 96, and the target's is 128"),
        (SHARING, {}, {"vocab_size": 280}, "vocabulary has 280 tokens"),
        ("gemma3_text", {}, {}, "the target is of another family"),
        (SHARING, {"num_centroids": 7}, {}, "320 tokens do not make 7 clusters"),
        (SHARING, {"centroid_intermediate_top_k": 41}, {}, "of which 41 are chosen"),
        (SHARING, {}, {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input"),
    ],
)
def test_a_misfit_is_refused_with_what_differs(
    head_named, target_of, tmp_path, target, fields, text, reason
):
    config = shutil.copytree(head_named("clusters").path, tmp_path / "a") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | text, **fields)
    with pytest.raises(ModelError, match=reason):
        built(config.parent, target_of(target))


@pytest.mark.parametrize(
    ("order", "reason"),
    [(torch.arange(1, 321), "names the token 320"), (torch.zeros(320), "must hold integers")],
)
def test_clusters_must_hold_tokens(head_named, tmp_path, order, reason):
    head = head_named("clusters")
    weights = shutil.copytree(head.path, tmp_path / "a") / "model.safetensors"
    save_file(load_file(weights) | {TOKEN_ORDER: order}, weights)
    with pytest.raises(ModelError, match=reason):
        built(weights.parent, head.target)


@pytest.mark.parametrize("name", ["clusters", "tied"])
@pytest.mark.parametrize("backend", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)])
def test_served_it_drafts_as_transformers_does_and_changes_no_reply(head_named, name, backend):
    head, settings = head_named(name), backend | {"quantization": "none"}
    prompts = [TOKENS[:2], TOKENS[2:]]
    params = SamplingParams(max_tokens=30, temperature=0.8, seed=1, logprobs=2, ignore_eos=True)
    with serving(head.target, speculation="off", **settings) as service:
        plain = service.complete(prompts, params)
    with coaching(head, texts_of(prompts, plain), **settings) as service:
        fast = service.complete(prompts, params)
        cold = dict(service.coach.seen)
        fast += service.complete(prompts, params)  # from the prefix cache
    assert list(map(essence, fast)) == list(map(essence, plain * 2))
    assert all(0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens for reply in fast)
    assert len(cold) > 20
    assert worst_error(head, cold) < TOLERANCE
    for key, logits in cold.items():
        np.testing.assert_array_equal(service.coach.seen[key], logits)


def test_it_is_a_draft_and_no_model(head_named, cli):
    head = head_named("clusters")
    assert "Gemma 4 assistant head: 3 layers, hidden size 64" in cli(
        "inspect", head.target, "--draft", head.path
    )
    assert "is a draft head (Gemma 4 assistant); give the model" in cli("inspect", head.path)
