"""A warm request computes only what is new, and says what a cold one says."""

import pytest

from outrider import LLM, SamplingParams
from outrider.api.options import Options
from outrider.sequence.request import EngineRequest
from tests.support.running import (
    engine_of,
    essence,
    loaded,
    random_tokens,
    rows_counted,
    run_requests,
    serving,
)

PARAMS = SamplingParams(max_tokens=21, temperature=0.8, seed=5, logprobs=2, ignore_eos=True)


def converse(service, turns=4):
    prompt, replies = random_tokens(37), []
    for turn in range(turns):
        replies += service.complete([prompt], PARAMS)
        prompt = [*prompt, *replies[-1].token_ids, *random_tokens(9, seed=turn + 1)]
    return replies


@pytest.mark.parametrize("quantization", ["q8_0", "none"])
def test_a_warm_conversation_equals_a_cold_one(target, draft, quantization):
    with serving(target, quantization=quantization, speculation="off", prefix_cache=False) as cold:
        expected = converse(cold)
        assert cold.model.worker.pages.idle == 0
    with serving(target, quantization=quantization, draft=str(draft), speculation="fixed") as warm:
        replies = converse(warm)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert [reply.stats.cached_tokens for reply in expected] == [0] * 4
    # A reply's last token has never been run.
    assert [r.stats.prompt_tokens - r.stats.cached_tokens for r in replies] == [37, 10, 10, 10]


def test_only_new_tokens_are_run_in_the_target_and_in_the_draft(target, draft):
    with serving(target, draft=str(draft), speculation="fixed", lookup=False) as service:
        prompt = random_tokens(150)
        [first] = service.complete([prompt], PARAMS)
        longer = [*prompt, *first.token_ids, *random_tokens(9, seed=1)]
        model = service.model
        with rows_counted(model.worker) as rows, rows_counted(model.draft.worker) as draft_rows:
            [warm] = service.complete([longer], PARAMS)
    with serving(target, draft=str(draft), speculation="fixed", lookup=False) as service:
        [cold] = service.complete([longer], PARAMS)
    assert rows[0] == 10
    assert draft_rows[0] <= 17
    assert warm.stats.speculation.by_position == cold.stats.speculation.by_position


def test_rejected_and_discarded_drafts_are_never_reused(target):
    """The model is its own draft, so drafts run on past the end token."""
    with serving(target, speculation="off") as service:
        prompt = random_tokens(20)
        [whole] = service.complete([prompt], PARAMS)
    with serving(target, draft=str(target), speculation="fixed") as service:
        stopping = SamplingParams(**vars(PARAMS) | {"stop_token_ids": [whole.token_ids[2]]})
        service.complete([prompt], stopping)
        [again] = service.complete([[*prompt, *whole.token_ids]], PARAMS)
    assert again.stats.cached_tokens == 22


def test_a_salt_keeps_its_cache_to_itself(target):
    with LLM(target) as llm:
        salts = ["ours", "theirs", None, "ours", None]
        replies = [
            llm.generate([5] * 50, SamplingParams(max_tokens=1, cache_salt=s)) for s in salts
        ]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, 0, 49, 49]


def test_prompts_sent_together_share_their_beginning(target):
    prompts = [[*random_tokens(300), last] for last in range(5, 13)]
    with serving(target, speculation="off") as service, rows_counted(service.model.worker) as rows:
        service.complete(prompts, SamplingParams(max_tokens=1))
    assert sum(rows) < 3 * 300


def test_prompt_logprobs_bypass_the_cache_and_match_the_replys(target):
    with serving(target, max_step_rows=16) as service:
        prompt = random_tokens(40)
        [reply] = service.complete([prompt], PARAMS)
        scoring = Options(prompt_logprobs=2, prompt_only=True)
        [[update]] = run_requests(
            service, EngineRequest([*prompt, *reply.token_ids], PARAMS, scoring)
        )
    assert update.ending.stats.cached_tokens == update.ending.stats.completion_tokens == 0
    assert len(update.prompt_logprobs) == 60
    assert tuple(update.prompt_logprobs[39:]) == reply.logprobs


def test_a_retry_keeps_the_prefill_that_its_first_try_finished(target):
    request = EngineRequest(random_tokens(300), PARAMS)
    with loaded(target) as model:
        engine = engine_of(model, {"rows": 100})
        engine.add(first_try := engine.make_sequences([request], print))
        engine.step()
        first_try.cancel()
        engine.step()
        assert engine.scheduler.idle
        engine.add(retry := engine.make_sequences([request], print))
        engine.step()
    assert retry.sequences[0].cached_tokens == 100
