"""DRY, XTC, typical sampling, top-n-sigma and mirostat, and samplers in any order."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.api.sampling_settings import resolve
from outrider.backends import reference
from outrider.backends.host_sampling import HostLogits
from outrider.sampling.dry import Repeats
from outrider.sampling.sampler import SampledRows, Sampler

PIECES = [bytes([letter]) for letter in b"abcde"] + [b"x"] * 995


def samples(probabilities, count=1, prompt=(), **settings):
    params, options = resolve({"seed": 1, "logprobs": 20} | settings, post_sampling_probs=True)
    repeats = Repeats.of(prompt, params, PIECES) if params.dry_multiplier else None
    logits = np.log(np.array([probabilities], np.float32))
    sampler = Sampler(
        params, prompt, logits.size, [], options=options, pieces=PIECES, repeats=repeats
    )
    return [
        sampler.sample(SampledRows(iter(()), HostLogits(logits, reference.draw)), 0)
        for _ in range(count)
    ]


def left_of(probabilities, **settings):
    """The probability with which each token is drawn."""
    left = dict(samples(probabilities, **settings)[0].top_logprobs)
    return [math.exp(left.get(token, -math.inf)) for token in range(len(probabilities))]


RISING, FALLING = [0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]
XTC = {"xtc_probability": 0.99}
DRY = {"dry_multiplier": 1, "dry_base": 1.1, "dry_sequence_breakers": []}


@pytest.mark.parametrize(
    ("probabilities", "settings", "expected"),
    [  # The values are those of llama.cpp's tests/test-sampling.cpp, in proportion.
        (FALLING, XTC | {"xtc_threshold": 0.09}, [0, 0, 0, 0.1]),
        (FALLING, XTC | {"xtc_threshold": 0.19}, [0, 0, 0.2, 0.1]),
        (FALLING, XTC | {"xtc_threshold": 0.29}, [0, 0.3, 0.2, 0.1]),
        (FALLING, XTC | {"xtc_threshold": 0.39}, FALLING),
        ([0.97, 0.01, 0.01, 0.01], {"typical_p": 0.5}, [0.97, 0, 0, 0]),
        ([0.4, 0.2, 0.2, 0.2], {"typical_p": 0.5}, [0, 0.2, 0.2, 0.2]),
        (RISING, {"top_n_sigma": 1}, [0, 0, 0.428571, 0.571429]),
        (RISING, {"top_n_sigma": 0}, RISING),
        (RISING, {"top_n_sigma": 3}, RISING),
        ([0.25] * 4, DRY | {"prompt": [0, 1]}, [0.25] * 4),
        ([0.25] * 4, DRY | {"prompt": [0, 1, 2, 0, 1]}, [0.296923, 0.296923, 0.109232, 0.296923]),
        ([0.2] * 5, DRY | {"prompt": [0, 1, 3, 4, 0, 1], "dry_sequence_breakers": "d"}, [0.2] * 5),
        (
            [0.2] * 5,
            DRY | {"prompt": [0, 1, 2, 0, 1], "dry_multiplier": 2},
            [0.241818, 0.241818, 0.032727, 0.241818, 0.241818],
        ),
        ([0.2] * 5, DRY | {"prompt": [0, 1, 2, 3, 4, 0, 1], "dry_allowed_length": 4}, [0.2] * 5),
    ],
)
def test_llama_cpps_own_values(probabilities, settings, expected):
    shares = np.array(expected) / sum(expected)
    assert left_of(probabilities, **settings) == pytest.approx(shares, abs=1e-5)


def test_the_order_of_the_samplers_counts():
    cut = {"top_k": 2, "top_p": 0.55}
    assert left_of(RISING, samplers="kpt", **cut) == pytest.approx([0, 0, 0, 1])
    assert left_of(RISING, samplers="pkt", **cut) == pytest.approx([0, 0, 3 / 7, 4 / 7])
    assert left_of(RISING, samplers="kt", typical_p=0.1, **cut) == pytest.approx(
        [0, 0, 3 / 7, 4 / 7]
    )
    penalty = {"prompt": [3], "repetition_penalty": 50, "top_k": 1}
    assert left_of(RISING, samplers="ekt", **penalty) == [0, 0, 1, 0]
    assert left_of(RISING, samplers="ket", **penalty) == [0, 0, 0, 1]


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.7])
def test_the_chain_leaves_what_the_built_in_samplers_do(temperature):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(20))
    usual = {"top_k": 12, "top_p": 0.9, "min_p": 0.2, "temperature": temperature}
    for order in ("tskpm", "skpmt"):
        chained = left_of(probabilities, samplers=order, top_n_sigma=100, **usual)
        assert chained == pytest.approx(left_of(probabilities, samplers=order, **usual), abs=1e-6)


def test_xtc_strikes_as_often_as_it_is_asked_to():
    settings = {"xtc_probability": 0.3, "xtc_threshold": 0.25, "samplers": "xt", "temperature": 0}
    counts = Counter(sample.token for sample in samples(FALLING, 2000, **settings))
    assert counts.keys() == {0, 1}
    assert counts[1] == pytest.approx(600, abs=70)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 4])
def test_mirostat_holds_the_surprise_at_its_target(version, tau):
    zipf = 1 / np.arange(1, 1001) ** 1.1
    drawn = samples(zipf / zipf.sum(), 600, mirostat=version, mirostat_tau=tau, top_k=1)
    assert -np.mean([sample.logprob for sample in drawn[100:]]) / math.log(2) == pytest.approx(
        tau, abs=0.1
    )


@pytest.mark.parametrize("settings", [{"mirostat": 1}, {"mirostat": 2}, {"typical_p": 0}, XTC])
@pytest.mark.parametrize("temperature", [0, 1e-30, 100])
def test_flat_or_certain_logits_still_give_a_token(settings, temperature):
    drawn = samples([0.25] * 4, 50, temperature=temperature, **settings)
    assert all(0 <= sample.token < 4 for sample in drawn)


def slow_dry(tokens, allowed, window, breakers):
    """Each token's longest repetition, straight from the definition."""
    tokens = tokens[-window:] if window > 0 else tokens
    text, longest = "".join("abcde"[token] for token in tokens), {}
    ends = [at + len(b) for b in breakers for at in range(len(text)) if text.startswith(b, at)]
    unbroken = len(text) - max(ends, default=0)
    for place in range(1, len(text)):
        fitting = [
            n for n in range(min(place, unbroken) + 1) if text.endswith(text[place - n : place])
        ]
        if fitting[-1] >= allowed and text[place] not in breakers:
            longest[tokens[place]] = max(longest.get(tokens[place], 0), fitting[-1])
    return {token: -(2.0 ** (length - allowed)) for token, length in longest.items()}


@given(
    tokens=st.lists(st.sampled_from([0, 0, 1, 1, 2, 3]), max_size=30),
    in_prompt=st.integers(0, 30),
    allowed=st.integers(0, 3),
    window=st.sampled_from([-1, 6, 12]),
    breakers=st.sets(st.sampled_from(["d", "ca", "cab"])),
)
def test_dry_finds_the_longest_repetitions(tokens, in_prompt, allowed, window, breakers):
    settings = {"dry_allowed_length": allowed, "dry_penalty_last_n": window, "dry_base": 2}
    params, _ = resolve(DRY | settings | {"dry_sequence_breakers": sorted(breakers)})
    repeats = Repeats.of(tokens[:in_prompt], params, PIECES).after(tokens[in_prompt:], PIECES)
    found = dict(zip(*(each.tolist() for each in repeats.bias(PIECES)), strict=True))
    assert found == slow_dry(tokens, allowed, window, breakers)
