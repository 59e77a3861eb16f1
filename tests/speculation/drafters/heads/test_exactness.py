"""fast == plain with every kind of head, and a head's state wherever the prefix goes."""

import contextlib
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from outrider import PlannerControls, SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.sequence.request import EngineRequest
from outrider.speculation.drafters.lookup import LookupDrafter
from tests.support.heads.cases import CASES
from tests.support.heads.coaching import (
    TOLERANCE,
    Coached,
    coaching,
    draft_setting,
    texts_of,
    worst_error,
)
from tests.support.running import (
    BACKEND,
    FREE_ROWS,
    ON_GPU,
    ON_TORCH,
    HedgingDrafter,
    essence,
    loaded,
    random_tokens,
    rows_counted,
    run_requests,
    service_of,
    serving,
)

GREEDY = SamplingParams(max_tokens=45, temperature=0, logprobs=2, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, seed=5, top_p=0.9, frequency_penalty=0.3)
PROMPTS = [random_tokens(1), random_tokens(9, seed=1) * 3, random_tokens(70, seed=2)]
CPU_HEADS = ["dflash", "dflash2", "dspark", "eagle3", "mtp", "qwen3.5 mtp", "dflash2 for glm5_next"]
CPU_HEADS += ["glm5_next mtp", "deepseek_v3 mtp"]
# Between them the first two use every op, and CPU tensors are slow.
TORCH_HEADS = ["dflash2", "eagle3", *(("dflash", "dspark", "mtp") if ON_GPU else ())]


@pytest.fixture(
    scope="module",
    params=[
        *((name, {}) for name in CPU_HEADS),
        *(pytest.param((name, ON_TORCH), marks=pytest.mark.torch_backend) for name in TORCH_HEADS),
    ],
    ids=lambda case: f"{case[0]}-{case[1].get('backend', 'cpu')}",
)
def head(request, head_named):
    name, backend = request.param
    with mock.patch.dict(BACKEND, backend):
        yield head_named(name)


@pytest.fixture(scope="module")
def plain(head):
    with serving(head.target, speculation="off", prefix_cache=False, threads=1) as service:
        yield service


@pytest.fixture(scope="module")
def model(head):
    settings = {"speculation": "fixed", "max_draft_tokens": head.most_drafts, "threads": 2}
    with loaded(head.target, controls=FREE_ROWS, **settings, **draft_setting(head)) as model:
        yield model


@contextlib.contextmanager
def coached(model, texts, capacity=(), **speculation):
    """A service with an empty cache, whose `coach` stands in for the head."""
    coach = Coached(model.draft.drafter, texts)
    with service_of(model, capacity, drafters=[coach], **speculation) as service:
        service.coach = coach
        yield service
        assert not service.loop.engine.stats().speculation.drafter_failures


def assert_same_logits(seen, expected, at_least):
    common = seen.keys() & expected.keys()
    assert len(common) >= at_least
    for key in common:
        np.testing.assert_array_equal(seen[key], expected[key])


def cold_logits(model, prompts, replies, params):
    """Of each prompt alone, with nothing cached."""
    seen = {}
    for prompt in prompts:
        with coached(model, texts_of(prompts, replies)) as service:
            service.complete([prompt], params)
        seen |= service.coach.seen
    return seen


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "mode", [{}, {"fixed": False, "max_draft_tokens": 15}], ids=["fixed", "auto"]
)
def test_a_head_as_it_is_beside_lookup(model, plain, params, mode):
    expected = plain.complete(PROMPTS, params)
    encode = partial(model.tokenizer.encode, add_special_tokens=False)
    lookup = LookupDrafter(model.tokenizer.pieces, encode, reply_memory=True)
    with service_of(model, drafters=[lookup, model.draft.drafter], **mode) as fast:
        replies = [fast.complete([prompt], params)[0] for prompt in PROMPTS]
        replies += fast.complete(PROMPTS, params)
        assert not fast.loop.engine.stats().speculation.drafter_failures
        name = fast.model.draft.name
    assert list(map(essence, replies)) == list(map(essence, expected * 2))
    assert any(name in reply.stats.speculation.by_drafter for reply in replies)


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_a_batch_drafts_and_replies_as_its_requests_do_alone(model, plain, params):
    expected = plain.complete(PROMPTS, params)
    with coached(model, texts_of(PROMPTS, expected), {"rows": 37}) as service:
        replies = service.complete(PROMPTS, params)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert all(0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens for reply in replies)
    assert_same_logits(service.coach.seen, cold_logits(model, PROMPTS, expected, params), 80)


def test_after_a_second_choice_it_drafts_as_after_a_first(model, plain):
    expected, kept_leaves = plain.complete(PROMPTS, SAMPLED), []
    with coached(model, texts_of(PROMPTS, expected), **HedgingDrafter.PLANNED) as service:
        service.observe(lambda step: kept_leaves.extend(each.kept_leaf for each in step.scheduled))
        replies = service.complete(PROMPTS, SAMPLED)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert any(kept_leaves) != bool(model.worker.capacity.state_checkpoints)
    with coached(model, texts_of(PROMPTS, expected), max_draft_tokens=1) as one_by_one:
        one_by_one.complete(PROMPTS, SAMPLED)
    cold = one_by_one.coach.seen | cold_logits(model, PROMPTS, expected, SAMPLED)
    assert_same_logits(service.coach.seen, cold, 10)


def test_after_a_fork(head):
    def choices(service):
        request = EngineRequest(PROMPTS[2], replace(SAMPLED, max_tokens=24), Options(choices=3))
        return [join_chunks([each.chunk for each in own]) for own in run_requests(service, request)]

    with serving(head.target, speculation="off", quantization="none") as service:
        expected = choices(service)
    with coaching(head, texts_of(PROMPTS[2:] * 3, expected), quantization="none") as service:
        replies = choices(service)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert len({reply.token_ids for reply in replies if reply.stats.accepted_tokens}) == 3
    assert worst_error(head, service.coach.seen) < TOLERANCE


def test_after_preemption(model, plain):
    prompts = [random_tokens(10 + 7 * i, seed=i) for i in range(6)]
    expected = plain.complete(prompts, SAMPLED)
    with coached(model, texts_of(prompts, expected), {"pages": 13, "positions": 112}) as service:
        assert list(map(essence, service.complete(prompts, SAMPLED))) == list(
            map(essence, expected)
        )
        assert service.loop.engine.scheduler.preemptions > 0
        assert service.model.worker.pages.free == 13
    assert_same_logits(service.coach.seen, cold_logits(model, prompts, expected, SAMPLED), 80)


def test_a_second_turn_computes_only_its_new_tokens_and_drafts_as_it_does_cold(model, plain):
    """In the first turn the head has stood down throughout."""
    [first] = plain.complete(PROMPTS[2:], SAMPLED)
    longer = [[*PROMPTS[2], *first.token_ids, *random_tokens(9, seed=3)]]
    expected = plain.complete(longer, SAMPLED)
    with coached(model, texts_of(longer, expected)) as service:
        service.complete(PROMPTS[2:], replace(SAMPLED, speculation="off"))
        with rows_counted(service.model.worker) as rows:
            [warm] = service.complete(longer, SAMPLED)
    assert essence(warm) == essence(expected[0])
    assert rows[0] == 10
    cold = cold_logits(model, longer, expected, SAMPLED)
    assert_same_logits(service.coach.seen, cold, len(cold))


def test_after_steps_in_which_it_stood_down(model, plain, tmp_path):
    expected, length_file = plain.complete(PROMPTS, GREEDY), tmp_path / "length"
    texts, controls = texts_of(PROMPTS, expected), PlannerControls(length_file=length_file)
    with (
        coached(model, texts, controls=controls) as service,
        rows_counted(service.model.worker) as rows,
    ):
        forward = service.model.worker.forward

        def pausing(segments):
            length_file.write_text("force 0" if len(rows) % 6 < 3 else "")
            return forward(segments)

        service.model.worker.forward = pausing
        replies = service.complete(PROMPTS, GREEDY)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert all(reply.stats.speculation.stood_down["set_by_control"] >= 6 for reply in replies)
    assert_same_logits(service.coach.seen, cold_logits(model, PROMPTS, expected, GREEDY), 20)


@pytest.mark.parametrize("name", ["dflash2", "speculators eagle3"])
def test_a_head_that_overflows_leaves_the_target_alone(deep_target, tmp_path, name):
    head = CASES[name].write(tmp_path, deep_target)
    tensors = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    for key in tensors:
        if key.endswith("norm.weight"):
            tensors[key][3] = 1e30
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    with serving(deep_target, speculation="off") as service:
        expected = service.complete(PROMPTS, SAMPLED)
    with serving(deep_target, draft=str(head.path), speculation="fixed") as service:
        assert list(map(essence, service.complete(PROMPTS, SAMPLED))) == list(
            map(essence, expected)
        )
