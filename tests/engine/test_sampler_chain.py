"""llama.cpp's samplers give the same reply under any drafter."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.api.results import join_chunks
from tests.support.running import (
    FREE_ROWS,
    TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    service_of,
)

PROMPTS = [random_tokens(4, seed=1) * 3]
# The bias makes the random model repeat itself, and gives it favourites for XTC to exclude.
PLAIN = SamplingParams(
    max_tokens=24, logprobs=2, ignore_eos=True, seed=3, logit_bias={20: 6, 21: 6, 22: 6}
)
SAMPLERS = {
    "dry": {"dry_multiplier": 3, "dry_allowed_length": 1, "dry_sequence_breakers": []},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    "typical": {"typical_p": 0.3},
    "top_n_sigma": {"top_n_sigma": 0.5},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 1, "mirostat_eta": 0.5},
    "mirostat 2": {"mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.5},
}


@pytest.fixture(
    scope="module", params=[{}, pytest.param(TORCH, marks=pytest.mark.torch_backend, id="torch")]
)
def model(target, draft, request):
    with loaded(target, draft=str(draft), controls=FREE_ROWS, **request.param) as model:
        yield model


def run(model, params, drafters=(), **speculation):
    speculation = {"fixed": True, "max_draft_tokens": 4} | speculation
    with service_of(model, drafters=drafters, **speculation) as service:
        [reply] = service.complete(PROMPTS, params)
        assert not service.loop.engine.stats().speculation.drafter_failures
    return reply


@pytest.mark.parametrize("name", SAMPLERS)
def test_drafts_change_nothing(model, name):
    params = replace(PLAIN, **SAMPLERS[name])
    plain = run(model, params)
    assert plain.token_ids != run(model, PLAIN).token_ids
    replies = [
        run(model, params, [ScriptedDrafter(PROMPTS, [plain], wrong)])
        for wrong in (lambda _: False, lambda _: True, lambda place: place == 2)
    ]
    hedging = HedgingDrafter(PROMPTS, [plain], lambda place: place == 1)
    replies.append(run(model, params, [hedging], **HedgingDrafter.PLANNED))
    replies.append(run(model, params, [model.draft.drafter]))
    assert [*map(essence, replies)] == [essence(plain)] * 5
    assert [bool(reply.stats.accepted_tokens) for reply in replies] == [1, 0, 1, 1, 1]


def test_asking_for_the_samplers_probabilities_changes_no_token(model):
    params = replace(PLAIN, top_k=2, temperature=0.7, logprobs=3)
    with service_of(model) as service:
        outputs = service.generate(PROMPTS, params, post_sampling_probs=True)
        reply = join_chunks([output.chunk for output in outputs])
    assert reply.token_ids == run(model, params).token_ids
    assert {len(entry.top) for entry in reply.logprobs} == {2}
