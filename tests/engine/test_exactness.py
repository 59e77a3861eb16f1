"""fast == plain: tokens, text and logprobs, whatever the drafter, batch, chunk or threads."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from tests.support.running import (
    FREE_ROWS,
    INSTRUCTION_SETS,
    ON_GPU,
    TORCH,
    ScriptedDrafter,
    essence,
    random_tokens,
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
TORCH_TYPES = {"float32": {}}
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


@pytest.fixture
def check(target, settings, plain):
    """Runs every case alone and in a batch, and returns (drafted, accepted) over them all."""

    def run(wrong=None, **options):
        replies = []
        for name, params in PARAMS.items():
            drafters = wrong and [ScriptedDrafter(PROMPTS, plain[name], wrong)]
            with serving(target, drafters, **settings | options) as service:
                alone = [service.complete([prompt], params)[0] for prompt in PROMPTS]
                together = service.complete(PROMPTS, params)
                assert not service.loop.engine.stats().speculation.drafter_failures
            assert list(map(essence, alone + together)) == list(map(essence, plain[name] * 2))
            replies += alone + together
        stats = [reply.stats for reply in replies]
        return sum(s.drafted_tokens for s in stats), sum(s.accepted_tokens for s in stats)

    return run


def test_without_speculation(check):
    assert check(speculation="off", threads=2) == (0, 0)


def test_lookup(check):
    drafted, _ = check(speculation="fixed")
    assert drafted > 0


@pytest.mark.parametrize("mode", ["fixed", "auto"])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_draft_model(check, draft, mode, threads):
    drafted, accepted = check(
        draft=str(draft), speculation=mode, threads=threads, controls=FREE_ROWS
    )
    assert 0 < accepted < drafted


def test_the_target_as_its_own_draft_is_always_right(check, target):
    drafted, accepted = check(draft=str(target), speculation="fixed", lookup=False)
    assert accepted == drafted > 0


def test_an_always_right_drafter(check):
    drafted, accepted = check(
        lambda position: False, speculation="fixed", max_draft_tokens=19, threads=2
    )
    assert accepted == drafted > 0


def test_an_always_wrong_drafter(check):
    drafted, accepted = check(lambda position: True, speculation="fixed")
    assert drafted > accepted == 0


@pytest.mark.parametrize("at", [1, 2, 3])
def test_a_drafter_that_is_wrong_at_one_position(check, at):
    drafted, accepted = check(lambda position: position == at, speculation="fixed")
    assert 0 < accepted < drafted


@pytest.mark.parametrize("rows", [1, 2, 7, 17])
def test_any_prefill_chunk_size(check, draft, rows):
    drafted, _ = check(draft=str(draft), speculation="fixed", max_step_rows=rows)
    assert (drafted > 0) == (rows > 1)
