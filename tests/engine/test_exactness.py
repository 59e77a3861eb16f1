"""fast == plain: tokens, text and logprobs, whatever the drafter, batch, chunk or threads."""

from dataclasses import replace
from functools import partial

import pytest

from outrider import SamplingParams
from outrider.speculation.drafters.lookup import LookupDrafter
from tests.support.running import (
    FREE_ROWS,
    INSTRUCTION_SETS,
    ON_GPU,
    TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    service_of,
    serving,
)

PROMPTS = [random_tokens(1), random_tokens(9, seed=1) * 3, random_tokens(70, seed=2)]
BASE = SamplingParams(max_tokens=40, logprobs=3, ignore_eos=True, seed=11)
PARAMS = {
    "greedy": replace(BASE, temperature=0),
    "seeded": replace(BASE, temperature=0.8),
    "every control": replace(
        BASE,
        temperature=0.8,
        top_k=30,
        top_p=0.9,
        min_p=0.02,
        presence_penalty=0.4,
        frequency_penalty=0.3,
        repetition_penalty=1.2,
        logit_bias={5: 3.0, 6: -100, 2: 4.0},
        min_tokens=20,
        ignore_eos=False,
    ),
}
FASTEST, *SLOWER = INSTRUCTION_SETS
# `make test-generic` makes the portable set the fastest.
SETUPS = [(FASTEST, kind) for kind in ("q8_0", "q4_0", "none")]
SETUPS += [(isa, "q8_0") for isa in SLOWER if isa != "portable"]
TORCH_TYPES = {"float32": {}, "int8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "int8"}}
if ON_GPU:  # where each type has kernels of its own
    TORCH_TYPES |= {name: {"dtype": name} for name in ("bfloat16", "float16")}
    TORCH_TYPES |= {name: {"quantization": name} for name in ("q8_0", "q4_0")}


@pytest.fixture(
    scope="module",
    params=[
        *(
            pytest.param({"instruction_set": i, "quantization": q}, id=f"{q}-{i}")
            for i, q in SETUPS
        ),
        *(
            pytest.param(TORCH | each, id=f"torch-{name}", marks=pytest.mark.torch_backend)
            for name, each in TORCH_TYPES.items()
        ),
    ],
)
def settings(request):
    return request.param


@pytest.fixture(scope="module")
def plain(target, settings):
    """Each prompt alone, on one thread, without speculation."""
    with serving(target, speculation="off", threads=1, **settings) as service:
        return {
            name: [service.complete([prompt], params)[0] for prompt in PROMPTS]
            for name, params in PARAMS.items()
        }


@pytest.fixture(scope="module")
def model(target, draft, settings):
    with loaded(target, draft=str(draft), threads=2, controls=FREE_ROWS, **settings) as model:
        yield model


@pytest.fixture
def check(model, plain):
    """Runs every case alone and in a batch, and returns (drafted, accepted) over them all.

    `drafters` makes a case's drafters from its plain replies.
    """

    def run(drafters, model=model, capacity=(), **speculation):
        replies, speculation = [], {"fixed": True, "max_draft_tokens": 4} | speculation
        for name, params in PARAMS.items():
            own = drafters(plain[name])
            with service_of(model, capacity, drafters=own, **speculation) as service:
                alone = [service.complete([prompt], params)[0] for prompt in PROMPTS]
                together = service.complete(PROMPTS, params)
                assert not service.loop.engine.stats().speculation.drafter_failures
            assert list(map(essence, alone + together)) == list(map(essence, plain[name] * 2))
            replies += alone + together
        stats = [reply.stats for reply in replies]
        return sum(s.drafted_tokens for s in stats), sum(s.accepted_tokens for s in stats)

    return run


def lookup(model):
    encode = partial(model.tokenizer.encode, add_special_tokens=False)
    return LookupDrafter(model.tokenizer.pieces, encode, reply_memory=True)


def lookup_and_draft(model):
    return lambda plain: [lookup(model), model.draft.drafter]


def scripted(wrong):
    return lambda plain: [ScriptedDrafter(PROMPTS, plain, wrong)]


def test_without_speculation(check):
    assert check(lambda plain: []) == (0, 0)


def test_lookup(check, model):
    drafted, _ = check(lambda plain: [lookup(model)])
    assert drafted > 0


@pytest.mark.parametrize(
    "mode", [{}, {"fixed": False, "max_draft_tokens": 15}], ids=["fixed", "auto"]
)
def test_a_draft_model(check, model, mode):
    drafted, accepted = check(lookup_and_draft(model), **mode)
    assert 0 < accepted < drafted


def test_the_target_as_its_own_draft_on_one_thread_is_always_right(check, target, settings):
    with loaded(target, draft=str(target), threads=1, **settings) as model:
        drafted, accepted = check(lambda plain: [model.draft.drafter], model)
    assert accepted == drafted > 0


def test_an_always_right_drafter(check):
    drafted, accepted = check(scripted(lambda position: False), max_draft_tokens=19)
    assert accepted == drafted > 0


def test_an_always_wrong_drafter(check):
    drafted, accepted = check(scripted(lambda position: True))
    assert drafted > accepted == 0


@pytest.mark.parametrize("at", [1, 2, 3])
def test_a_drafter_that_is_wrong_at_one_position(check, at):
    drafted, accepted = check(scripted(lambda position: position == at))
    assert 0 < accepted < drafted


@pytest.mark.parametrize("at", [0, 2])
def test_second_choices(check, at):
    def hedging(plain):
        return [HedgingDrafter(PROMPTS, plain, lambda position: position >= at)]

    drafted, accepted = check(hedging, **HedgingDrafter.PLANNED)
    # Without leaves, a step would accept only the tokens before the first wrong one.
    assert drafted > accepted > (at + 0.5) / (at + 2) * BASE.max_tokens * len(PROMPTS) * 4


@pytest.mark.parametrize("rows", [1, 2, 7, 17])
def test_any_prefill_chunk_size(check, model, rows):
    drafted, _ = check(lookup_and_draft(model), capacity={"rows": rows})
    assert (drafted > 0) == (rows > 1)
