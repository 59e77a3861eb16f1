"""A draft model's fault only lowers acceptance, so its logits are checked against an oracle."""

import contextlib

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.sampling.sampler import Sampler
from outrider.speculation.drafters.interface import DraftQuery
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.running import (
    bare_sequence,
    essence,
    loaded,
    random_tokens,
    relative_error,
    run_in_chunks,
    serving,
)

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


class Watching(Sampler):
    def __init__(self):
        super().__init__(GREEDY, [0], 300, [])
        self.seen = []

    def sample_draft(self, rows, index, earlier, runners_up):
        self.seen.append(rows.logits.to_host()[index, :300].copy())
        return super().sample_draft(rows, index, earlier, runners_up)


def sequence(tokens):
    return bare_sequence(tokens, sampler=Watching())


@contextlib.contextmanager
def drafter_of(folder, lookup=False):
    with loaded(folder, draft=str(folder), quantization="none", lookup=lookup) as model:
        yield model.speculation.drafters[-1]


def chain(drafter, sequences, length):
    guesses = [[] for _ in sequences]
    for _ in range(length):
        queries = [
            DraftQuery(each, list(own), 1) for each, own in zip(sequences, guesses, strict=True)
        ]
        for own, draft in zip(guesses, drafter.propose(queries), strict=True):
            own += draft.tokens
    return guesses


def assert_saw_logits_of(folder, each, text, count):
    expected = oracle_logits(folder, text)[-count:, :300]
    np.testing.assert_allclose(each.sampler.seen[-count:], expected, atol=2e-4)


def test_draft_logits_are_right_after_any_acceptance_or_pause(draft):
    sequences = [sequence(random_tokens(300)), sequence(random_tokens(3, seed=1))]
    steps = [(0, 1), (1, 1), (3, 1), (4, 1), (2, 20), (4, 20), (4, 0), (0, 0)]
    with drafter_of(draft) as drafter:
        for accepted, own_tokens in steps:
            for each, guesses in zip(sequences, chain(drafter, sequences, 4), strict=True):
                assert_saw_logits_of(draft, each, each.tokens + guesses[:3], 4)
                each.tokens.extend(guesses[:accepted] + random_tokens(own_tokens, accepted))


@pytest.mark.parametrize("prompt_length", [9, 254, 255, 256])
@pytest.mark.parametrize("agreed", range(5))
def test_one_pass_checks_expected_tokens_up_to_the_first_it_disputes(draft, prompt_length, agreed):
    with drafter_of(draft) as drafter:
        [own] = chain(drafter, [sequence(random_tokens(prompt_length))], 6)
        each = sequence(random_tokens(prompt_length))
        expected = own[:agreed] + [token ^ 1 for token in own[agreed:4]]
        [answer] = drafter.propose([DraftQuery(each, [], 9, expected)])
        assert answer.tokens == own[: agreed + 1]
        following = DraftQuery(each, answer.tokens, 1)
        assert drafter.estimated_rows(following) == 1
        assert drafter.propose([following])[0].tokens == [own[agreed + 1]]
        assert_saw_logits_of(draft, each, each.tokens + answer.tokens, agreed + 2)


def test_the_draft_model_batches_across_requests(draft, monkeypatch):
    with drafter_of(draft) as drafter:
        forward, sizes = drafter.worker.forward, []
        monkeypatch.setattr(drafter.worker, "forward", lambda e: sizes.append(len(e)) or forward(e))
        chain(drafter, [sequence(random_tokens(9, i)) for i in range(5)], 3)
    assert sizes == [5, 5, 5]


def test_of_a_very_long_prompt_it_reads_the_opening_and_the_end(tmp_path):
    folder, each = (
        write_folder(tmp_path, max_position_embeddings=4096),
        sequence(random_tokens(2500)),
    )
    with drafter_of(folder) as drafter:
        assert drafter.estimated_rows(DraftQuery(each, [], 1)) == 2048
        [guesses] = chain(drafter, [each], 2)
    assert_saw_logits_of(folder, each, each.tokens[:256] + each.tokens[-1792:] + guesses[:1], 2)


def test_a_probe_skims_and_leaves_later_answers_right(draft):
    each = sequence(random_tokens(300))
    with drafter_of(draft) as drafter:
        probe = DraftQuery(each, [], 1, probe=True)
        assert drafter.estimated_rows(probe) == 96
        drafter.propose([probe])
        assert_saw_logits_of(draft, each, each.tokens[:12] + each.tokens[-84:], 1)
        each.tokens.append(7)
        assert drafter.estimated_rows(probe) == 1
        chain(drafter, [each], 1)
    assert_saw_logits_of(draft, each, each.tokens, 1)


def test_beside_lookup_it_skims_a_long_prompt_until_the_reply_is_long_too(tmp_path):
    folder, each = (
        write_folder(tmp_path, max_position_embeddings=1024),
        sequence(random_tokens(300)),
    )
    with drafter_of(folder, lookup=True) as drafter:
        assert drafter.estimated_rows(DraftQuery(sequence(random_tokens(192)), [], 1)) == 192
        for reply_length in range(0, 256, 51):
            each.tokens += random_tokens(300 + reply_length - len(each.tokens), reply_length)
            chain(drafter, [each], 1)
            assert_saw_logits_of(folder, each, each.tokens[:12] + each.tokens[216:], 1)
        each.tokens.append(7)
        chain(drafter, [each], 1)
    assert_saw_logits_of(folder, each, each.tokens, 1)


def test_a_draft_with_a_shorter_context_and_less_padding_slides(target, tmp_path):
    short = write_folder(tmp_path, max_position_embeddings=24, vocab_size=304)
    prompt, params = random_tokens(10), SamplingParams(max_tokens=60, seed=1, ignore_eos=True)
    with serving(target, draft=str(short), lookup=False, speculation="fixed") as service:
        [fast] = service.complete([prompt], params)
        assert not service.loop.engine.stats().speculation.drafter_failures
    with serving(target, speculation="off") as service:
        assert essence(service.complete([prompt], params)[0]) == essence(fast)
    assert set(fast.stats.speculation.stood_down) <= {"no_room"}


def test_a_draft_model_out_of_pages_stands_down(draft):
    with drafter_of(draft) as drafter:
        drafter.worker.pages.size = 1
        guesses = chain(drafter, [sequence(random_tokens(size)) for size in (14, 15)], 8)
        assert drafter.estimated_rows(DraftQuery(sequence([5]), [], 1)) == 0
    assert list(map(len, guesses)) == [3, 0]


def test_a_token_that_only_the_target_has_does_not_stop_the_draft(draft):
    with drafter_of(draft) as drafter:
        assert list(map(len, chain(drafter, [sequence([5, 999, 6])], 2))) == [2]


@pytest.mark.parametrize(
    ("quantization", "types"),
    [(None, ("q8_0", "q5_0")), ("q4_0", ("q4_0+q8_0", "q5_0")), ("none", ("f32", "f32"))],
)
def test_only_the_draft_is_cut_to_five_bits(target, draft, quantization, types):
    with loaded(target, draft=str(draft), quantization=quantization) as model:
        assert (model.runner.plan.type_names, model.draft.runner.plan.type_names) == types
        logits = run_in_chunks(model.draft.runner, random_tokens(70))
    assert relative_error(logits, oracle_logits(draft, random_tokens(70))) < 0.25


def test_a_model_that_drafts_for_itself_keeps_its_weights(target):
    with loaded(target, draft=f"{target}/") as model:
        assert model.draft.runner.plan.type_names == "q8_0"
