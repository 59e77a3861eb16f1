"""LongRoPE: short factors for a token that follows at most 64 others, and long ones after that."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.backends.step import Segment
from outrider.sequence.request import EngineRequest
from outrider.weights.types import WeightType
from tests.support import running
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.families import LONG_ROPE
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    TORCH,
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    reference_runner,
    rows_counted,
    run_requests,
    serving,
)

ORIGINAL = LONG_ROPE["original_max_position_embeddings"]
PARAMS = SamplingParams(max_tokens=14, temperature=0.8, seed=1, logprobs=2, ignore_eos=True)
TEXT = random_tokens(90)
# Each begins like the longer ones, so a cache that mixed the two kinds would show.
PROMPTS = [TEXT[:length] for length in (20, 51, 52, 57, 63, 64, 65, 90)]
EXACT = {"quantization": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("phi3"), family="phi3", **LONG_ROPE)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((EXACT, None), id="cpu"),
        pytest.param((EXACT, 21), id="window"),
        pytest.param((TORCH, None), id="torch", marks=pytest.mark.torch_backend),
    ],
)
def model(request, tmp_path_factory):
    settings, window = request.param
    folder = tmp_path_factory.mktemp("phi3")
    write_folder(folder, family="phi3", sliding_window=window, **LONG_ROPE)
    with loaded(folder, speculation="fixed", max_draft_tokens=6, **settings) as model:
        yield model


@pytest.fixture(scope="module")
def plain(model):
    return [cold(model, prompt) for prompt in PROMPTS]


def service_of(model, drafters=(), **capacity):
    return running.service_of(model, capacity, drafters=drafters)


def cold(model, prompt):
    with service_of(model) as service:
        return service.complete([prompt], PARAMS)[0]


def replies_to(service, request):
    return [
        join_chunks([each.chunk for each in updates]) for updates in run_requests(service, request)
    ]


def assert_like_transformers(folder, prompt, reply):
    """It picks the factors by the length of all that it is given."""
    text = [*prompt, *reply.token_ids]
    short, whole = oracle_logits(folder, text[:ORIGINAL]), oracle_logits(folder, text)
    logprobs = torch.tensor(np.vstack([short, whole[ORIGINAL:]])[:, :300]).log_softmax(1)
    expected = [logprobs[at - 1, text[at]] for at in range(len(prompt), len(text))]
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], expected, atol=2e-4)


def test_replies_match_transformers_on_both_sides(model, plain):
    for prompt, reply in zip(PROMPTS, plain, strict=True):
        assert_like_transformers(model.plan.checkpoint.path, prompt, reply)


@pytest.mark.parametrize("context", [None, ORIGINAL - 1, ORIGINAL, ORIGINAL + 2])
def test_a_gguf_file_matches_in_any_context_without_a_warning(folder, context, tmp_path, caplog):
    file = write_gguf(tmp_path / "model.gguf", folder, lambda name: WeightType.F32)
    caplog.clear()  # transformers warns of this config, if no earlier test has used it
    with serving(file, max_model_len=context, **EXACT) as service:
        assert not caplog.text
        assert_like_transformers(folder, TEXT[:57], service.complete([TEXT[:57]], PARAMS)[0])


def test_the_reference_has_the_short_factors_too(folder):
    segment = Segment(TEXT[:ORIGINAL], 0, range(4), ORIGINAL, short=True)
    expected = oracle_logits(folder, TEXT[:ORIGINAL])
    np.testing.assert_allclose(reference_runner(folder).all_logits([segment]), expected, atol=2e-4)


@pytest.mark.parametrize("wrong_at", [None, 0, 2])
def test_drafts_change_nothing_in_a_batch_of_both_kinds(model, plain, wrong_at):
    drafter = ScriptedDrafter(PROMPTS, plain, lambda at: at == wrong_at)
    with service_of(model, [drafter]) as service:
        fast = service.complete(PROMPTS, PARAMS)
    assert list(map(essence, fast)) == list(map(essence, plain))
    assert all(reply.stats.drafted_tokens > 0 for reply in fast)


def test_the_cache_serves_each_kind_only_its_own(model, plain):
    with service_of(model) as service:
        for index in [7, 0, 6, 5, 1, 4, 2, 3, 7]:
            [warm] = service.complete([PROMPTS[index]], PARAMS)
            assert essence(warm) == essence(plain[index])
            assert index != 0 or warm.stats.cached_tokens == 0
        assert warm.stats.cached_tokens == len(PROMPTS[7]) - 1


def test_a_text_is_computed_once_more_and_both_kinds_stay_cached(model, plain):
    prompt, reply = PROMPTS[3], plain[3]
    with service_of(model) as service:
        with rows_counted(service.model.worker) as rows:
            service.complete([prompt], PARAMS)
        assert sum(rows) == ORIGINAL + len(prompt) + PARAMS.max_tokens - 1
        for again in prompt, [*prompt, *reply.token_ids]:
            assert service.complete([again], PARAMS)[0].stats.cached_tokens == len(again) - 1


def test_crossing_shows_a_stranger_nothing_of_a_private_prompt(model):
    private = Options(private_prompt=True, private_reply=True)
    with service_of(model) as service:
        run_requests(service, EngineRequest(TEXT[:57], PARAMS, private))
        for length in 57, 80:
            guess = TEXT[:56] + random_tokens(length - 56, seed=length)
            [updates] = run_requests(service, EngineRequest(guess, PARAMS, private))
            assert updates[-1].ending.stats.cached_tokens == 0


@pytest.mark.parametrize("pages", [10, 15])
def test_preempted_requests_resume_exactly(model, pages):
    prompts = [random_tokens(length, seed=length) for length in (9, 40, 55, 60, 64, 70)]
    params = replace(PARAMS, max_tokens=40)
    with service_of(model) as service:
        expected = list(map(essence, service.complete(prompts, params)))
    with service_of(model, pages=pages, idle_pages=pages) as service:
        assert list(map(essence, service.complete(prompts, params))) == expected
        assert service.loop.engine.scheduler.preemptions > 0
        assert service.model.worker.pages.free == pages


@pytest.mark.parametrize("length", [57, ORIGINAL])
def test_each_choice_crosses_on_its_own(model, length):
    with service_of(model) as service:
        replies = replies_to(service, EngineRequest(TEXT[:length], PARAMS, Options(choices=3)))
    assert len({reply.token_ids for reply in replies}) == 3
    for reply in replies:
        assert_like_transformers(model.plan.checkpoint.path, TEXT[:length], reply)


@pytest.mark.parametrize("rows", [7, 256])
def test_prompt_logprobs_equal_the_replys(model, plain, rows):
    scoring = Options(prompt_logprobs=2, prompt_only=True)
    with service_of(model, rows=rows) as service:
        for prompt, reply in zip(PROMPTS, plain, strict=True):
            [[update]] = run_requests(
                service, EngineRequest([*prompt, *reply.token_ids], PARAMS, scoring)
            )
            assert tuple(update.prompt_logprobs[len(prompt) - 1 :]) == reply.logprobs


def test_a_model_that_drafts_for_itself_is_always_right(folder):
    with serving(folder, speculation="off") as service:
        expected = list(map(essence, service.complete(PROMPTS, PARAMS)))
    with serving(folder, draft=str(folder), speculation="fixed", lookup=False) as service:
        replies = [service.complete([prompt], PARAMS)[0] for prompt in PROMPTS]
    assert list(map(essence, replies)) == expected
    assert all(0 < each.stats.drafted_tokens == each.stats.accepted_tokens for each in replies)


def test_a_draft_model_changes_factors_where_its_target_does_not(folder, target):
    with serving(target, speculation="off") as service:
        expected = list(map(essence, service.complete(PROMPTS, PARAMS)))
    settings = {"speculation": "fixed", "lookup": False, "strict_drafters": True}
    with serving(target, draft=str(folder), **settings) as service:
        replies = service.complete(PROMPTS, PARAMS)
    assert list(map(essence, replies)) == expected
    assert all(reply.stats.drafted_tokens > 0 for reply in replies)
