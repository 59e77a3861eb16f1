import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy import special, stats

from outrider import RequestError, SamplingParams
from outrider.api.results import join_chunks
from outrider.backends.cpu.draw import draw
from outrider.backends.cpu.library import load_library
from outrider.backends.host_sampling import HostLogits
from outrider.jit.instruction_sets import choose
from outrider.sampling.sampler import SampledRows, Sampler
from outrider.sequence.request import EngineRequest
from tests.support.checkpoints import oracle_logits
from tests.support.oracle_sampling import oracle_probabilities
from tests.support.running import random_tokens, run_requests, serving

SIGNIFICANCE = 1e-3


def sampled(params, logits, count):
    """The tokens that a sequence draws with the CPU's kernel, if its logits never change."""
    sampler = Sampler(params, [], len(logits), [])
    on_host = HostLogits(logits[None], partial(draw, load_library(choose(None))))
    rows = SampledRows(iter(()), on_host)
    return [sampler.sample(rows, 0).token for _ in range(count)]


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
def test_draws_follow_the_distribution(controls):
    logits = np.random.default_rng(0).normal(0, 2, 200).astype(np.float32)
    tokens = sampled(SamplingParams(seed=1, **controls), logits, 20_000)
    counts = np.bincount(tokens, minlength=200)
    assert p_value(counts, oracle_probabilities(logits, **controls)) > SIGNIFICANCE
    hotter = controls | {"temperature": controls["temperature"] * 1.1}
    assert p_value(counts, oracle_probabilities(logits, **hotter)) < SIGNIFICANCE


def test_a_long_tail_gets_its_share():
    logits = np.full(50_000, math.log(0.1 / 49_999), np.float32)
    logits[0] = math.log(0.9)
    in_tail = np.count_nonzero(sampled(SamplingParams(seed=2), logits, 5000))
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
        requests = [
            EngineRequest(prompt, SamplingParams(max_tokens=3, seed=s, ignore_eos=True, **controls))
            for s in range(3000)
        ]
        chunks = [[output.chunk for output in own] for own in run_requests(service, *requests)]
        replies = list(map(join_chunks, chunks))
    assert 0 < sum(reply.stats.accepted_tokens for reply in replies) < len(replies)
    seen = Counter(reply.token_ids[:2] for reply in replies)
    assert seen.keys() <= joint.keys()
    assert p_value([seen[pair] for pair in joint], np.array([*joint.values()])) > SIGNIFICANCE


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
def test_a_vanishing_temperature_is_greedy(temperature):
    logits = np.random.default_rng(0).normal(0, 20, 200).astype(np.float32)
    params = SamplingParams(temperature=temperature, top_p=0.9, min_p=0.1)
    assert sampled(params, logits, 1) == [logits.argmax()]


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
