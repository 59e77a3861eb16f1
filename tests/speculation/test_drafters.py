"""A drafter's fault only lowers acceptance, so each is checked against an oracle of its own."""

import random

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.backends import reference
from outrider.sampling.sampler import Sampler
from outrider.speculation.drafters.interface import Ask, Draft
from outrider.speculation.drafters.lookup import LookupDrafter
from outrider.speculation.policy import AutoPolicy, FixedPolicy, keep_best_rows
from outrider.speculation.suffix_index import SuffixIndex
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.running import essence, loaded, random_tokens, serving

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


def longest_repeat_by_search(tokens):
    text = bytes(tokens)
    for length in range(len(text) - 1, 0, -1):
        if (start := text[:-1].find(text[-length:])) >= 0:
            return length, start + length
    return 0, 0


@pytest.mark.parametrize("alphabet", [1, 2, 3, 20])
def test_the_index_finds_the_longest_repeat(alphabet):
    choices, index, tokens = random.Random(alphabet), SuffixIndex(), []
    for _ in range(300):
        tokens.append(choices.randrange(alphabet))
        index.append(tokens[-1])
        assert index.longest_repeat() == longest_repeat_by_search(tokens)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([9, 2, 7, 1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 1, 2], [1, 2, 1, 2]),
    ],
)
def test_lookup_continues_the_longest_match(tokens, expected):
    [draft] = LookupDrafter().propose([Ask(0, tokens, 4, 0.0, None)])
    assert draft.tokens == expected


def test_lookup_never_rescans_the_history():
    class Counting(list):
        read = 0

        def __getitem__(self, where):
            part = super().__getitem__(where)
            self.read += len(part)
            return part

    drafter, tokens = LookupDrafter(), Counting(random_tokens(5000))
    drafter.propose([Ask(0, tokens, 4, 0.0, None)])
    tokens.read = 0
    tokens.append(7)
    drafter.propose([Ask(0, tokens, 4, 0.0, None)])
    assert 0 < tokens.read <= 5


class Watching(Sampler):
    def __init__(self):
        super().__init__(GREEDY, [], 300, [], reference.draw)
        self.seen = []

    def guess(self, logits, earlier_guesses):
        self.seen.append(logits.copy())
        return super().guess(logits, earlier_guesses)


def test_draft_logits_are_right_after_any_acceptance_or_pause(target, draft):
    with loaded(target, draft=str(draft), quantization="none", lookup=False) as model:
        [drafter], texts = model.drafters, [random_tokens(300), random_tokens(3, seed=1)]
        for accepted, own_tokens in [
            (0, 1),
            (1, 1),
            (3, 1),
            (4, 1),
            (2, 20),
            (4, 20),
            (4, 0),
            (0, 0),
        ]:
            asks = [Ask(i, text, 4, 0.0, Watching()) for i, text in enumerate(texts)]
            for ask, proposal in zip(asks, drafter.propose(asks), strict=True):
                expected = oracle_logits(draft, ask.tokens + proposal.tokens)[-5:-1, :300]
                np.testing.assert_allclose(ask.sampler.seen, expected, atol=2e-4)
                ask.tokens.extend(proposal.tokens[:accepted] + random_tokens(own_tokens, accepted))


def test_the_draft_model_batches_across_requests(target, draft, monkeypatch):
    with loaded(target, draft=str(draft), lookup=False) as model:
        [drafter], sizes = model.drafters, []
        forward = drafter.runner.forward
        monkeypatch.setattr(drafter.runner, "forward", lambda e: sizes.append(len(e)) or forward(e))
        drafter.propose([Ask(i, random_tokens(9, i), 3, 0.0, Watching()) for i in range(5)])
    assert sizes == [5, 5, 5]


def test_a_long_prompt_is_caught_up_on_over_several_steps(tmp_path):
    folder = write_folder(tmp_path, max_position_embeddings=4096)
    with loaded(folder, draft=str(folder), lookup=False) as model:
        asks = [Ask(i, random_tokens(size), 2, 0.0, Watching()) for i, size in enumerate([2500, 5])]
        steps = [[len(d.tokens) for d in model.drafters[0].propose(asks)] for _ in range(3)]
    assert steps == [[0, 2], [0, 2], [2, 2]]


def test_a_draft_with_a_shorter_context_and_less_padding_stands_down(target, tmp_path):
    short = write_folder(tmp_path, max_position_embeddings=24, vocab_size=304)
    prompt, params = random_tokens(10), SamplingParams(max_tokens=60, seed=1, ignore_eos=True)
    with serving(target, draft=str(short), lookup=False, speculation="fixed") as service:
        [fast] = service.complete([prompt], params)
        assert not service.loop.engine.speculator.failures
    with serving(target, speculation="off") as service:
        assert essence(service.complete([prompt], params)[0]) == essence(fast)
    assert 0 < fast.stats.drafted_tokens <= 4 * 14


def test_rows_go_to_the_likeliest_guesses_of_all_requests():
    drafts = [Draft([1, 2, 3], [0.9, 0.5, 0.05]), Draft([4, 5], [0.7, 0.3])]

    def kept(policy, max_rows):
        return [draft.tokens for draft in keep_best_rows(policy, drafts, 2, max_rows)]

    assert kept(FixedPolicy(3), 100) == [[1, 2, 3], [4, 5]]
    assert kept(FixedPolicy(3), 4) == [[1], [4]]
    assert kept(AutoPolicy(3, cheap_rows=8), 100) == [[1, 2], [4, 5]]
    assert kept(AutoPolicy(3, cheap_rows=4), 100) == [[1, 2], [4]]


def test_a_draft_model_out_of_pages_stands_down(target, draft):
    with loaded(target, draft=str(draft), lookup=False) as model:
        [drafter] = model.drafters
        drafter.runner.pages.size = 1
        asks = [Ask(i, random_tokens(size), 8, 0.0, Watching()) for i, size in enumerate([14, 15])]
        assert [len(draft.tokens) for draft in drafter.propose(asks)] == [3, 0]


def test_a_token_that_only_the_target_has_does_not_stop_the_draft(target, draft):
    with loaded(target, draft=str(draft), lookup=False) as model:
        [proposal] = model.drafters[0].propose([Ask(0, [5, 999, 6], 2, 0.0, Watching())])
    assert len(proposal.tokens) == 2
