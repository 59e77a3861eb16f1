"""The device's sampler against the host's, and the host's against transformers."""

from itertools import chain
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from outrider.backends import reference
from outrider.backends.host_sampling import HostLogits, lowest_kept_logit, sample_row
from outrider.backends.row_sampling import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    Bias,
    Cutoffs,
    Penalties,
    RowSampling,
)
from outrider.backends.step import Segment, StepInput
from outrider.backends.torch.logits import DeviceLogits, sample_on_device
from outrider.models.heads.readout import Readout
from tests.backends.torch.rig import device_of
from tests.support.oracle_sampling import oracle_probabilities

ROWS, VOCAB = 5, 67

tokens = st.integers(0, VOCAB - 1)
temperatures = st.sampled_from([1e-30, 0.3, 1.0, 1.7, 50.0])
cutoffs = st.builds(
    Cutoffs,
    top_k=st.sampled_from([0, 1, 5, VOCAB - 1, 900]),
    top_p=st.sampled_from([0.0, 0.31, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    temperature=temperatures,
)


def token_arrays(unique=False, most=20):
    return st.lists(tokens, unique=unique, max_size=most).map(lambda each: np.array(each, np.int64))


@st.composite
def biases(draw):
    biased = draw(token_arrays(unique=True))
    sizes = arrays.arrays(np.float32, len(biased), elements=st.floats(-9, 9, width=32))
    return Bias(biased, draw(sizes | st.just(-np.inf)))


@st.composite
def penalties(draw):
    seen, sizes = draw(token_arrays(most=60)), st.floats(-2, 2)
    counted = seen[draw(st.integers(0, len(seen))) :]
    return Penalties(seen, counted, draw(st.floats(0.5, 2)), draw(sizes), draw(sizes))


def optional(strategy):
    return st.none() | strategy


common = {
    "row": st.integers(0, ROWS - 1),
    "vocab_size": st.just(VOCAB),
    "biases": st.lists(biases(), max_size=3),
    "allowed_tokens": optional(token_arrays(unique=True)),
    "penalties": optional(penalties()),
    "grammar_mask": optional(st.binary(min_size=12, max_size=12)),
    "cutoffs": optional(cutoffs),
    "temperature": st.just(0.0) | temperatures,
    "noise_key": st.integers(0, 2**64 - 1),
}
target_rows = st.builds(
    RowSampling, **common, forced_token=optional(tokens), logprobs=optional(st.integers(0, 20))
)
drafter_rows = st.builds(
    RowSampling, **common, from_drafter=st.just(True), runners_up=st.integers(0, 3)
)
runs_of_rows = st.lists(st.lists(target_rows | drafter_rows, max_size=4), max_size=3)


@st.composite
def outputs(draw, width=VOCAB + 5):
    """Half of them are rounded, so that many logits tie."""
    rows = np.random.default_rng(draw(st.integers(0, 999))).normal(0, 3, (ROWS, width))
    return (rows.round() if draw(st.booleans()) else rows).astype(np.float32)


def on_host(rows, runs, readout=None):
    return [list(HostLogits(rows, reference.draw, readout).sample(run)) for run in runs]


def on_device(rows, runs, readout=None):
    token_map = None if not readout or readout.tokens is None else torch.tensor(readout.tokens)
    logits = DeviceLogits(device_of(), torch.tensor(rows), readout, token_map)
    return [list(each) for each in logits.sample_runs(runs)]


def assert_alike(actual, expected):
    assert [[s.token for s in run] for run in actual] == [[s.token for s in r] for r in expected]
    for ours, theirs in zip(chain(*actual), chain(*expected), strict=True):
        assert ours[1:3] == pytest.approx(theirs[1:3], abs=1e-5)
        np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, rtol=0, atol=1e-5)
        np.testing.assert_allclose(ours.runners_up, theirs.runners_up, rtol=0, atol=1e-5)


@given(outputs(), runs_of_rows)
def test_the_device_samples_what_the_host_does(rows, runs):
    assert_alike(on_device(rows, runs), on_host(rows, runs))


@given(outputs(), st.lists(cutoffs, min_size=1, max_size=3))
def test_the_device_cuts_off_where_the_host_does(rows, mixed):
    """The draws are so hot that the last token to be kept is as likely as the first."""
    run = [
        RowSampling(row=key % ROWS, vocab_size=VOCAB, cutoffs=each, temperature=1e3, noise_key=key)
        for key in range(20)
        for each in mixed
    ]
    assert on_device(rows, [run]) == on_host(rows, [run])


@given(outputs(), runs_of_rows)
def test_a_sample_on_the_device_has_the_same_bits_in_any_batch(rows, runs):
    alone = [[on_device(rows, [[row]])[0][0] for row in run] for run in runs]
    with mock.patch("outrider.backends.torch.logits._LOGITS_AT_ONCE", 7 * VOCAB):
        assert on_device(rows, runs * 3) == alone * 3


@given(outputs(width=30), st.lists(drafter_rows, max_size=3), st.booleans(), st.booleans())
def test_a_readout_gives_the_same_drafts_on_the_device(rows, run, reduced, capped):
    readout = Readout(
        vocab_size=VOCAB + 3,
        logit_count=25,
        tokens=np.arange(25) * 2 + 21 if reduced else None,
        multiplier=2.0 if capped else 1.0,
        softcap=40.0 if capped else None,
    )
    assert_alike(on_device(rows, [run], readout), on_host(rows, [run], readout))


@pytest.mark.parametrize("sample", [on_host, on_device])
def test_a_run_ends_at_its_first_rejected_draft_token(sample):
    rows = np.eye(ROWS, VOCAB, dtype=np.float32)  # Row i gives token i.
    drafts = [[0, 1, 2, None], [9, 1, None], [0, 9, 2, None], [None, None]]
    runs = [
        [RowSampling(row=row, vocab_size=VOCAB, draft_token=token) for row, token in enumerate(own)]
        for own in drafts
    ]
    tokens = [[each.token for each in run] for run in sample(rows, runs)]
    assert tokens == [[0, 1, 2, 3], [0], [0, 1], [0, 1]]


@pytest.mark.parametrize("sample", [on_host, on_device])
def test_a_row_that_gives_no_token_says_why_and_spares_the_others(sample):
    rows = np.eye(ROWS, VOCAB, dtype=np.float32)
    rows[:3, 9] = np.nan, np.inf, -np.inf
    settings = {"vocab_size": VOCAB, "temperature": 0.01, "cutoffs": Cutoffs(3, 0.5, 0.1, 0.01)}
    runs = [[RowSampling(row=row, logprobs=2, **settings)] for row in range(ROWS)]
    runs[3][0].biases = [Bias(np.arange(VOCAB))]
    runs += [[RowSampling(row=row, from_drafter=True, **settings)] for row in (0, 2)]
    tokens = [run[0].token for run in sample(rows, runs)]
    assert tokens == [NOT_FINITE] * 3 + [NOTHING_ALLOWED, 4, NOTHING_ALLOWED, 2]


@pytest.mark.parametrize("sample", [on_host, on_device])
def test_runners_up_come_with_their_share_of_what_is_left(sample):
    rows = np.full((1, VOCAB), -np.inf, np.float32)
    rows[0, [7, 3, 5]] = np.log([0.6, 0.3, 0.1])
    [[drawn]] = sample(
        rows, [[RowSampling(row=0, vocab_size=VOCAB, from_drafter=True, runners_up=3)]]
    )
    assert drawn.token == 7
    np.testing.assert_allclose(drawn.runners_up, [(3, 0.75), (5, 1)], rtol=1e-5)


def test_a_faulty_rule_fails_only_its_own_segment():
    logits = DeviceLogits(device_of(), torch.eye(3, VOCAB))
    runs = [[RowSampling(row=0, vocab_size=VOCAB)] for _ in range(3)]
    runs[1][0].biases = [Bias(np.array([VOCAB]))]
    step = StepInput([Segment([0], 0, [0], outputs=1, sampling=[run]) for run in runs])
    first, faulty, last = (output.samples[0] for output in sample_on_device(step, logits))
    with pytest.raises(ValueError, match="a token that the model lacks"):
        next(faulty)
    assert (next(first).token, next(last).token) == (0, 2)


def test_a_retained_row_outlives_its_step():
    rows = np.eye(ROWS, VOCAB, dtype=np.float32)
    steps = HostLogits(rows, reference.draw), DeviceLogits(device_of(), torch.from_numpy(rows))
    retained = [logits.retain(3) for logits in steps]
    rows[:] = 0
    for logits in retained:
        [sample] = logits.sample([RowSampling(row=0, vocab_size=VOCAB)])
        assert sample.token == 3


@given(st.integers(0, 999), cutoffs.filter(lambda each: each.temperature > 0.1))
def test_cutoffs_keep_what_transformers_keeps(seed, cutoffs):
    logits = np.random.default_rng(seed).normal(0, 3, 500).astype(np.float32)
    kept = logits >= lowest_kept_logit(logits, cutoffs)
    np.testing.assert_array_equal(kept, oracle_probabilities(logits, **cutoffs._asdict()) > 0)


def test_penalties_count_the_reply_and_scale_the_prompt():
    def draw(logits, *_):
        assert logits.tolist() == [2, -8, 2 - 0.5 - 0.5, 2 - 0.5 - 0.25, 4]
        return 4

    seen = np.array([0, 1, 2, 2, 3])
    penalties = Penalties(seen, seen[2:], repetition=2, frequency=0.25, presence=0.5)
    sampling = RowSampling(row=0, vocab_size=5, penalties=penalties, temperature=1.0)
    assert sample_row(np.array([4, -4, 4, 4, 4], np.float32), sampling, draw).token == 4
