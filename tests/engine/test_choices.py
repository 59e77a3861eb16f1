"""Several choices from one prompt."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.engine.engine import Engine
from outrider.sequence.request import EngineRequest
from outrider.speculation.speculator import Speculator
from tests.support.running import (
    FREE_ROWS,
    ScriptedDrafter,
    essence,
    random_tokens,
    rows_counted,
    run_requests,
    serving,
)

PARAMS = SamplingParams(max_tokens=50, temperature=1, seed=5, logprobs=1, ignore_eos=True)
PROMPT = random_tokens(70)


def choices(service, count, params=PARAMS, prompts=(PROMPT,), **options):
    requests = [
        EngineRequest(prompt, params, Options(choices=count, **options)) for prompt in prompts
    ]
    return [join_chunks([u.chunk for u in updates]) for updates in run_requests(service, *requests)]


@pytest.fixture(scope="module")
def plain(target):
    with serving(target, speculation="off") as service:
        return choices(service, 6)


def test_each_choice_speculates_and_is_the_same_whatever_n_is(target, draft, plain):
    assert len({reply.text for reply in plain}) == 6
    with serving(target, draft=str(draft), controls=FREE_ROWS, reply_memory=False) as service:
        assert essence(service.complete([PROMPT], PARAMS)[0]) == essence(plain[0])
        for count in (2, 4):
            replies = choices(service, count)
            assert list(map(essence, replies)) == list(map(essence, plain[:count]))
            assert all(reply.stats.accepted_tokens > 0 for reply in replies)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_prompt_is_computed_once_and_its_pages_are_shared(target, prefix_cache):
    with serving(target, speculation="off", prefix_cache=prefix_cache) as service:
        pages, held = service.model.worker.pages, []
        service.loop.engine.observer = lambda step: held.append(pages.size - pages.free)
        with rows_counted(service.model.worker) as rows:
            choices(service, 4, replace(PARAMS, max_tokens=5))
    assert rows == [70, 4, 4, 4, 4]
    assert max(held) == 4 + 4


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 128},
        {"kv_cache_tokens": 208},
        {"kv_cache_tokens": 208, "prefix_cache": False},
        {"max_running_requests": 2},
    ],
)
def test_choices_that_do_not_all_fit_wait_their_turn(target, draft, plain, settings):
    with serving(target, draft=str(draft), speculation="fixed", **settings) as service:
        assert list(map(essence, choices(service, 6))) == list(map(essence, plain))
        for worker in (service.model.worker, service.model.draft.worker):
            assert worker.pages.free == worker.pages.size


def test_prompt_logprobs_survive_preemption_in_prefill(target):
    prompts = [random_tokens(15, seed=1), random_tokens(90, seed=2)]
    requests = [EngineRequest(prompt, PARAMS, Options(prompt_logprobs=1)) for prompt in prompts]

    def scores(service):
        return [updates[0].prompt_logprobs for updates in run_requests(service, *requests)]

    with serving(target) as service:
        expected = scores(service)
    with serving(target, speculation="off", kv_cache_tokens=128, max_step_rows=2) as service:
        assert scores(service) == expected
        assert service.loop.engine.scheduler.preemptions > 0
    assert list(map(len, expected)) == [14, 89]


def test_each_choice_has_its_own_ending(target, plain):
    stops = [plain[0].token_ids[0], plain[2].token_ids[7]]
    with serving(target) as service:
        replies = choices(service, 4, replace(PARAMS, stop_token_ids=stops))
    for reply, whole in zip(replies, plain, strict=False):
        ends = [index + 1 for index, token in enumerate(whole.token_ids) if token in stops]
        assert reply.token_ids == whole.token_ids[: min(ends, default=50)]
        assert reply.finish_reason == ("stop" if ends else "length")


def test_a_neighbours_drafts_do_not_change_when_four_choices_join(target, plain):
    params, own_prompt = replace(PARAMS, max_tokens=200), random_tokens(20, seed=9)
    with serving(target, speculation="off") as service:
        [own] = service.complete([own_prompt], params)
    drafter = ScriptedDrafter([own_prompt, *[PROMPT] * 6], [own, *plain])

    def drafts_by_step(company):
        with serving(target, controls=FREE_ROWS) as service:
            model, seen = service.model, []
            with rows_counted(model.worker) as passes:  # on this clock, each pass takes a second
                setup = replace(model.speculation, drafters=[drafter], max_draft_tokens=7)
                speculator = Speculator(setup, 300, lambda: len(passes))
                engine = Engine(model.worker, speculator, 64, model.tokenizer)
                engine.observer = lambda step: seen.append(
                    [each.verified for each in step.scheduled]
                )
                for requests, steps in (([EngineRequest(own_prompt, params)], 5), (company, 30)):
                    engine.add(engine.make_sequences(requests, lambda _: None))
                    for _ in range(steps):
                        engine.step()
        return seen

    alone, joined = (
        drafts_by_step([]),
        drafts_by_step([EngineRequest(PROMPT, PARAMS, Options(choices=4))]),
    )
    assert [step[0] for step in joined] == [step[0] for step in alone]
    assert [7] * 5 in joined
