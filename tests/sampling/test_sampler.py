import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import special, stats
from transformers.generation import logits_process as oracle

from outrider import RequestError, SamplingParams
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.jit.instruction_sets import choose
from outrider.sampling.cutoffs import lowest_kept_logit
from outrider.sampling.penalties import Penalties
from outrider.sampling.sampler import Sampler
from tests.support.checkpoints import oracle_logits
from tests.support.running import random_tokens, serving

SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def draws():
    return CpuBackend(load_library(choose(None)), threads=1)


def oracle_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    if top_k:
        scores = oracle.TopKLogitsWarper(top_k)(None, scores)
    scores = oracle.MinPLogitsWarper(min_p)(None, oracle.TopPLogitsWarper(top_p)(None, scores))
    return scores.softmax(-1)[0].numpy()


def p_value(counts, probabilities):
    """Chi-squared, with the rare outcomes pooled."""
    counts, expected = np.asarray(counts), probabilities * np.sum(counts)
    assert not counts[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, predicted = list(counts[common]), list(expected[common])
    if rare.any():
        observed, predicted = [*observed, counts[rare].sum()], [*predicted, expected[rare].sum()]
    return stats.chisquare(observed, predicted).pvalue


@pytest.mark.parametrize(
    "controls",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.7, "top_k": 12},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "min_p": 0.05},
    ],
)
def test_draws_follow_the_distribution(draws, controls):
    logits = np.random.default_rng(0).normal(0, 2, 200).astype(np.float32)
    sampler = Sampler(SamplingParams(seed=1, **controls), [], 200, [], draws)
    counts = np.bincount([sampler.sample(logits) for _ in range(20_000)], minlength=200)
    assert p_value(counts, oracle_probabilities(logits, **controls)) > SIGNIFICANCE
    hotter = controls | {"temperature": controls["temperature"] * 1.1}
    assert p_value(counts, oracle_probabilities(logits, **hotter)) < SIGNIFICANCE


def test_a_long_tail_gets_its_share(draws):
    logits = np.full(50_000, math.log(0.1 / 49_999), np.float32)
    logits[0] = math.log(0.9)
    sampler = Sampler(SamplingParams(seed=2), [], len(logits), [], draws)
    in_tail = sum(sampler.sample(logits) != 0 for _ in range(5000))
    assert stats.binomtest(in_tail, 5000, 0.1).pvalue > SIGNIFICANCE


def test_speculated_replies_follow_the_targets_distribution(target, draft):
    """The joint law of two tokens, of which the second is drafted and verified."""
    prompt, controls = random_tokens(5), {"temperature": 0.8, "top_k": 4}

    def law(tokens):
        return oracle_probabilities(oracle_logits(target, tokens)[-1, :300], **controls)

    first = law(prompt)
    joint = {
        (a, b): first[a] * chance
        for a in np.flatnonzero(first).tolist()
        for b, chance in enumerate(law([*prompt, a]))
    }
    with serving(target, draft=str(draft), speculation="fixed", quantization="none") as service:
        replies = [
            service.complete(
                [prompt], SamplingParams(max_tokens=3, seed=seed, ignore_eos=True, **controls)
            )[0]
            for seed in range(3000)
        ]
    assert 0 < sum(reply.stats.accepted_tokens for reply in replies) < len(replies)
    seen = Counter(reply.token_ids[:2] for reply in replies)
    assert seen.keys() <= joint.keys()
    assert p_value([seen[pair] for pair in joint], np.array([*joint.values()])) > SIGNIFICANCE


def test_cutoffs_keep_what_transformers_keeps():
    random = np.random.default_rng(0)
    for _ in range(300):
        logits = random.normal(0, random.uniform(0.5, 5), 500).astype(np.float32)
        controls = {
            "temperature": random.uniform(0.2, 2),
            "top_k": int(random.choice([0, 1, 40, 499, 900])),
            "top_p": random.choice([0, 0.3, 0.9, 1]),
            "min_p": random.choice([0, 0.05, 1]),
        }
        kept = logits >= lowest_kept_logit(
            logits, SamplingParams(**controls), controls["temperature"]
        )
        np.testing.assert_array_equal(kept, oracle_probabilities(logits, **controls) > 0)


def test_penalties_count_the_reply_and_scale_the_prompt():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2)
    penalties, logits = Penalties(params, [0, 1], None), np.array([4, -4, 4, 4, 4], np.float32)
    penalties.apply(logits, np.array([2, 2, 3]))
    assert logits.tolist() == [2, -8, 2 - 0.5 - 0.5, 2 - 0.5 - 0.25, 4]


def test_logprobs_are_the_models_own(target):
    prompt = random_tokens(8)
    params = SamplingParams(max_tokens=6, temperature=0.5, seed=1, logprobs=3, top_k=5)
    with serving(target, quantization="none") as service:
        [reply] = service.complete([prompt], params)
    logits = oracle_logits(target, [*prompt, *reply.token_ids])[len(prompt) - 1 : -1, :300]
    for entry, row in zip(reply.logprobs, special.log_softmax(logits, axis=1), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-4)
        assert [each.token_id for each in entry.top] == np.argsort(-row)[:3].tolist()


def test_padding_rows_are_never_sampled_and_unseeded_replies_differ(target):
    with serving(target) as service:
        params = SamplingParams(max_tokens=200, temperature=100, ignore_eos=True)
        first, second = service.complete([[5], [5]], params)
    assert max(first.token_ids + second.token_ids) < 300
    assert first.token_ids != second.token_ids


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-320, 1e-40, 1e-10])
def test_a_vanishing_temperature_is_greedy(draws, temperature):
    logits = np.random.default_rng(0).normal(0, 20, 200).astype(np.float32)
    params = SamplingParams(temperature=temperature, top_p=0.9, min_p=0.1)
    assert Sampler(params, [], 200, [], draws).sample(logits) == logits.argmax()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("logprobs", 21),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("logit_bias", {1: math.nan}),
        ("stop", ["x"] * 1025),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("speculation", "on"),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(RequestError, match=f"^{name} must be") as refusal:
        SamplingParams(**{name: value})
    assert refusal.value.param == name
