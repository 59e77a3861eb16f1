"""The 8-bit KV cache: near the reference, half the size, and as exact as the 16-bit one."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.trial_models import Trial, Windows
from outrider.jit.instruction_sets import choose
from outrider.models.specs import AttentionSpec, Matrix, Rope
from outrider.weights.types import WeightType
from tests.backends.cpu.test_state import (
    LARGE_HEADS,
    SLIDING,
    Sliding,
    each_of,
    piece,
    spoil,
    trial_of,
    without_pages_before,
)
from tests.support.checkpoints import write_folder
from tests.support.heads.cases import CASES, TARGET_LAYERS
from tests.support.heads.coaching import draft_setting
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import (
    FREE_ROWS,
    INSTRUCTION_SETS,
    essence,
    loaded,
    random_tokens,
    serving,
)

# The last head ends inside both a block and a vector.
WINDOWED = [*SLIDING, *LARGE_HEADS, Sliding(74, 100, 150)]
PARAMS = SamplingParams(max_tokens=30, temperature=0.8, seed=5, logprobs=2, ignore_eos=True)
PROMPTS = [random_tokens(1), random_tokens(9, seed=1) * 3, random_tokens(70, seed=2)]


@dataclass(frozen=True)
class LoudKeys:
    """The second half of each key is far larger than the first, and queries all but ignore it."""

    vocab_size, max_positions = 32, 40

    def forward(self, ops):
        def halves(name, second):
            first, other = (ops.embed(Matrix(name + half, 32, 32)) for half in "12")
            return ops.concat(ops.scale(first, 16.0), ops.scale(other, second))

        layer = AttentionSpec(layer=0, heads=1, kv_heads=1, head_size=64, scale=1.0, rope=Rope())
        attended = ops.attend(halves("q", 1e-3), halves("k", 1e4), halves("v", 16.0), layer)
        return ops.output_rows(attended)


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def backend(request):
    backend = CpuBackend(load_library(choose(request.param), True), threads=2)
    yield backend
    backend.close()


@each_of([Windows(), LoudKeys(), *WINDOWED])
def test_it_is_near_the_reference(backend, model):
    spoil(runner := trial_runner(backend, trial := trial_of(model), "none"))
    assert 1e-4 < trial.error_of(runner.all_logits(trial.batch)) < 0.02


@each_of(WINDOWED)
def test_chunks_change_no_bit_and_unused_slots_may_hold_nan(backend, model):
    [whole], runner = (trial := trial_of(model)).batch, trial_runner(backend, trial, None)
    expected = runner.all_logits(trial.batch).copy()
    for chunk in (1, 5, 37):
        spoil(runner)
        for start in range(0, model.max_positions, chunk):
            segment = piece(whole, start, start + chunk)
            actual = runner.all_logits([without_pages_before(segment, start + 1 - model.window)])
            np.testing.assert_array_equal(actual, expected[start : start + chunk])


def test_it_takes_about_half_the_memory_that_the_plan_says(tmp_path):
    folder, sizes = write_folder(tmp_path, head_dim=128, num_key_value_heads=4), []
    for kind in (None, "int8"):
        with loaded(folder, speculation="off", kv_cache_dtype=kind) as model:
            sizes.append(model.plan.state_bytes.page)
            assert model.runner.memory.kept.page_bytes == sizes[-1]
    assert 0.5 < sizes[1] / sizes[0] < 0.6


def assert_fast_equals_plain(target, **draft):
    settings = {"kv_cache_dtype": "int8", "controls": FREE_ROWS}
    with serving(target, speculation="off", prefix_cache=False, threads=1, **settings) as plain:
        expected = [plain.complete([prompt], PARAMS)[0] for prompt in PROMPTS]
    with serving(target, speculation="fixed", max_step_rows=37, **settings, **draft) as fast:
        replies = fast.complete(PROMPTS, PARAMS) + fast.complete(PROMPTS, PARAMS)
        assert fast.model.draft.runner.memory.format.int8
        assert not fast.loop.engine.stats().speculation.drafter_failures
        name = fast.model.draft.name
    assert list(map(essence, replies)) == list(map(essence, expected * 2))
    assert replies[-1].stats.cached_tokens > 0
    return sum(each.stats.speculation.by_drafter[name].drafted for each in replies[:3])


def test_a_draft_model_changes_no_bit(target, draft):
    assert assert_fast_equals_plain(target, draft=str(draft))


@pytest.mark.parametrize("name", ["gemma4 with shared layers", "qwen3.5"])
def test_nor_with_shared_or_recurrent_layers(tmp_path, name):
    folder = MODERN_CASES[name].write(tmp_path)
    assert assert_fast_equals_plain(folder, draft=str(folder))


@pytest.mark.parametrize("name", ["dflash2", "eagle3", "mtp"])
def test_nor_does_a_head(tmp_path, name):
    target = write_folder(tmp_path / "target", num_hidden_layers=TARGET_LAYERS)
    head = CASES[name].write(tmp_path / "head", target)
    assert assert_fast_equals_plain(head.target, **draft_setting(head))


def test_back_ends_for_both_types_of_cache_share_their_threads():
    trial = Trial.of(Windows(), WeightType.F32)
    with closing(CpuBackend(load_library(choose(None)), threads=2)) as floats:
        twin, own = floats.with_kv_cache(int8=True), CpuBackend(load_library(choose(None), True), 1)
        assert twin.pool.board is floats.pool.board
        shared, alone, exact = (
            trial_runner(each, trial, None).all_logits(trial.batch) for each in (twin, own, floats)
        )
    np.testing.assert_array_equal(shared, alone)
    assert not np.array_equal(shared, exact)
