"""fast == plain where state cannot be truncated: wrapped windows, and recurrent layers."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.loading.memory import hybrid_state_size_of
from outrider.sequence.request import EngineRequest
from tests.support import running
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import (
    ON_TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    assert_same,
    essence,
    loaded,
    random_tokens,
    rows_counted,
    run_requests,
)

PARAMS = SamplingParams(max_tokens=52, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
# The first reply starts inside every window, and the last prompt has long left it behind.
PROMPTS = [random_tokens(length, seed=length) for length in (2, 31, 100)]
NAMES = ["gemma3_text", "gemma4 with shared layers", "gpt_oss_mxfp4", "qwen3.5", "qwen3.5 moe"]
NAMES += ["qwen3_next"]
NAMES += ["glm5_next", "qwen4_exp"]  # Their rollbacks also reopen the indexer's pools.


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((name, {"threads": 2}), id=name) for name in NAMES),
        *(
            pytest.param((name, ON_TORCH), id=f"{name}-torch", marks=pytest.mark.torch_backend)
            for name in NAMES
            if name not in ("qwen3.5 moe", "qwen3_next")  # Between them, the others run their ops.
        ),
    ],
)
def case(request, tmp_path_factory):
    name, settings = request.param
    return MODERN_CASES[name].write(tmp_path_factory.mktemp("model")), settings


@pytest.fixture(scope="module")
def model(case):
    folder, settings = case
    with loaded(folder, speculation="fixed", max_draft_tokens=6, **settings) as model:
        yield model


def service_of(model, drafters=(), **capacity):
    return running.service_of(model, capacity, drafters=drafters)


def test_the_size_of_a_step_changes_no_reply(case):
    (folder, settings), params, replies = case, replace(PARAMS, max_tokens=4), []
    prompts = [random_tokens(100, seed) for seed in range(6)]
    for most in (None, 8192):
        with (
            running.serving(folder, speculation="off", max_step_rows=most, **settings) as service,
            rows_counted(service.model.worker) as rows,
        ):
            replies.append(list(map(essence, service.complete(prompts, params))))
    assert max(rows) == 600
    assert replies[0] == replies[1]


def cold(model, prompt, params=PARAMS):
    with service_of(model) as service:
        return service.complete([prompt], params)[0]


@pytest.fixture(scope="module")
def plain(model):
    return [cold(model, prompt) for prompt in PROMPTS]


def wrong_at(position, plain):
    return [ScriptedDrafter(PROMPTS, plain, lambda at: at == position)]


@pytest.mark.parametrize("position", range(7))
def test_a_rejection_at_every_position(model, plain, position):
    with service_of(model, wrong_at(position, plain)) as service:
        assert_same(replies := service.complete(PROMPTS, PARAMS), plain)
    for stats in (reply.stats for reply in replies):
        assert (stats.accepted_tokens > 0) == (position > 0)
        assert (stats.accepted_tokens < stats.drafted_tokens) == (position < 6)


@pytest.mark.parametrize("capacity", [{}, {"pages": 14}])
def test_windows_take_second_choices_and_recurrent_layers_get_none(model, plain, capacity):
    drafters = [HedgingDrafter(PROMPTS, plain, lambda at: True)]
    with running.service_of(model, capacity, drafters=drafters, **HedgingDrafter.PLANNED) as fast:
        assert_same(replies := fast.complete(PROMPTS, PARAMS), plain)
    is_recurrent = model.worker.capacity.state_checkpoints > 0
    assert all((reply.stats.accepted_tokens == 0) == is_recurrent for reply in replies)


@pytest.mark.parametrize("rows", [3, 16, 37])
def test_any_prefill_chunk_size(model, plain, rows):
    with service_of(model, wrong_at(2, plain), rows=rows) as service:
        assert_same(service.complete(PROMPTS, PARAMS), plain)


def test_a_fork_runs_the_prompt_once(model, plain):
    def choices(drafters, **capacity):
        with service_of(model, drafters, **capacity) as service:
            with rows_counted(service.model.worker) as rows:
                updates = run_requests(
                    service, EngineRequest(PROMPTS[2], PARAMS, Options(choices=3))
                )
            return [join_chunks([each.chunk for each in own]) for own in updates], sum(rows)

    forked, rows = choices(())
    assert rows == len(PROMPTS[2]) + 3 * (PARAMS.max_tokens - 1)
    one_by_one, more_rows = choices((), idle_pages=0, pages=10)
    assert more_rows > rows
    drafter = ScriptedDrafter([PROMPTS[2]] * 3, forked, lambda at: at == 3)
    for replies in (one_by_one, choices([drafter])[0]):
        assert_same(replies, forked)
    assert_same(forked[:1], plain[2:])


@pytest.mark.parametrize("idle_pages", [0, 14])
def test_after_a_preemption(model, plain, idle_pages):
    with service_of(model, wrong_at(4, plain), pages=14, idle_pages=idle_pages) as service:
        assert_same(service.complete(PROMPTS, PARAMS), plain)
        assert service.loop.engine.scheduler.preemptions > 0


def test_requests_take_turns_when_there_is_state_for_only_one(model, plain):
    rows = model.worker.capacity.rows
    window_pages, state_checkpoints = hybrid_state_size_of(model.plan, rows).slots(1, 512)
    sizes = {"window_pages": window_pages, "state_checkpoints": state_checkpoints}
    with service_of(model, wrong_at(4, plain), **sizes) as service:
        assert_same(service.complete(PROMPTS, PARAMS), plain)
        assert service.model.worker.pages.windowed.claimed == 0


def test_next_turns_recompute_nothing_before_the_place_where_they_part(model, plain):
    """One has dropped the reply and the marker that opened it. The other has kept them."""
    prompt, question, short = PROMPTS[2], random_tokens(9), replace(PARAMS, max_tokens=20)
    openings = prompt[:-6], [*prompt, *plain[2].token_ids[:-2]]
    with service_of(model) as service:
        service.complete([prompt], PARAMS)
        replies = [service.complete([opening + question], short)[0] for opening in openings]
    assert [reply.stats.cached_tokens for reply in replies] == list(map(len, openings))
    assert_same(replies, [cold(model, opening + question, short) for opening in openings])


def test_ten_windows_hold_no_more_pages_than_two(model):
    with service_of(model) as service:
        windowed, in_use = service.model.worker.pages.windowed, []
        pages = range(service.model.worker.pages.size)
        service.loop.engine.observer = lambda _: in_use.append(sum(p in windowed for p in pages))
        service.complete([PROMPTS[0]], replace(PARAMS, max_tokens=240))
    assert 0 < max(in_use[200:240]) <= max(in_use[:80])


def test_as_a_draft_it_goes_back_exactly(case, plain):
    """It is its own draft, so it is wrong only if others' wrong guesses have spoiled its state."""
    folder, settings = case
    drafting = {"draft": str(folder), "speculation": "fixed", "lookup": False}
    with loaded(folder, **drafting, **settings) as model:
        drafter, guesses = model.draft.drafter, []

        def propose(queries):
            propose_truly([replace(a, expected=[1] * min(a.limit - 1, 20)) for a in queries])
            propose_truly([replace(a, drafted=[*a.drafted, 1, 1], limit=1) for a in queries])
            guesses.append(len(queries))
            return propose_truly(queries)

        propose_truly, drafter.propose = drafter.propose, propose
        with service_of(model, [drafter]) as service:
            assert_same(replies := service.complete(PROMPTS, PARAMS), plain)
    assert guesses
    assert all(r.stats.accepted_tokens == r.stats.drafted_tokens > 0 for r in replies)
