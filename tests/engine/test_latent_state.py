"""fast == plain with a cache of latents, and with the keys of an indexer that layers share."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.sequence.request import EngineRequest
from tests.support.modern.latent import CASES
from tests.support.running import (
    ON_TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    assert_same,
    loaded,
    random_tokens,
    run_requests,
    service_of,
)

PARAMS = SamplingParams(max_tokens=24, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
# The first reply passes index_topk while it is being drafted for.
PROMPTS = [random_tokens(length, seed=length) for length in (2, 31, 75)]
WRONG = {"never": lambda at: False, "always": lambda at: True, "third": lambda at: at == 2}
NAMES = ["deepseek_v2, lite", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((name, {"threads": 2}), id=name) for name in NAMES),
        *(
            pytest.param((name, ON_TORCH), id=f"{name}-torch", marks=pytest.mark.torch_backend)
            for name in NAMES[1::2]  # Between them they use every op, and CPU tensors are slow.
        ),
    ],
)
def model(request, tmp_path_factory):
    name, settings = request.param
    folder = CASES[name].write(tmp_path_factory.mktemp("model"))
    with loaded(folder, speculation="fixed", max_draft_tokens=5, **settings) as model:
        yield model


def cold(model, prompt, params=PARAMS):
    with service_of(model, drafters=[]) as service:
        return service.complete([prompt], params)[0]


@pytest.fixture(scope="module")
def plain(model):
    return [cold(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("wrong", WRONG)
def test_a_draft_is_undone_wherever_it_is_wrong(model, plain, wrong):
    drafters = [ScriptedDrafter(PROMPTS, plain, WRONG[wrong])]
    with service_of(model, {"rows": 37}, drafters=drafters) as service:
        assert_same(replies := service.complete(PROMPTS, PARAMS), plain)
    for stats in (reply.stats for reply in replies):
        assert (stats.accepted_tokens > 0) == (wrong != "always")
        assert (stats.accepted_tokens < stats.drafted_tokens) == (wrong != "never")


def test_only_dense_attention_takes_second_choices(model, plain):
    drafters = [HedgingDrafter(PROMPTS, plain, WRONG["always"])]
    with service_of(model, drafters=drafters, **HedgingDrafter.PLANNED) as service:
        assert_same(replies := service.complete(PROMPTS, PARAMS), plain)
    is_dense = not any("indexer" in name for name in model.plan.checkpoint.tensors)
    assert any(reply.stats.accepted_tokens for reply in replies) == is_dense


def test_after_a_preemption(model, plain):
    drafters = [ScriptedDrafter(PROMPTS, plain, WRONG["third"])]
    with service_of(model, {"pages": 10}, drafters=drafters) as service:
        assert_same(service.complete(PROMPTS, PARAMS), plain)
        assert service.loop.engine.scheduler.preemptions > 0


def test_forks_and_later_turns_start_from_a_part_of_a_page(model, plain):
    turn = [*PROMPTS[1], *plain[1].token_ids[:-3], *random_tokens(9)]
    short = replace(PARAMS, max_tokens=8)
    with service_of(model, drafters=[]) as service:
        choices = run_requests(service, EngineRequest(PROMPTS[1], PARAMS, Options(choices=2)))
        forks = [join_chunks([each.chunk for each in own]) for own in choices]
        [later] = service.complete([turn], short)
    with service_of(model, {"idle_pages": 0, "pages": 4}, drafters=[]) as service:
        choices = run_requests(service, EngineRequest(PROMPTS[1], PARAMS, Options(choices=2)))
        assert_same(forks, [join_chunks([each.chunk for each in own]) for own in choices])
    assert later.stats.cached_tokens == len(turn) - 9
    assert_same([forks[0], later], [plain[1], cold(model, turn, short)])
