"""A row's logits depend on its own sequence alone, bit for bit."""

import numpy as np
import pytest

from outrider.backends.step import Segment
from tests.support.checkpoints import write_folder
from tests.support.families import QWEN3_MOE
from tests.support.running import INSTRUCTION_SETS, loaded, random_tokens, run_in_chunks

TOKENS = random_tokens(90)
MODELS = {
    # Wide enough for every op to be shared between threads, with a head of 4.5 vectors.
    "dense": {"head_dim": 72, "intermediate_size": 1000},
    # The window leaves the first chunk of attention behind.
    "experts": {"family": "qwen3_moe", "use_sliding_window": True, "sliding_window": 11}
    | QWEN3_MOE,
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("wide"), **MODELS[request.param])


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def isa(request):
    return request.param


@pytest.fixture(scope="module", params=["q8_0", "q4_0", "none"])
def settings(request, isa):
    return {"quantization": request.param, "instruction_set": isa, "max_running_requests": 2}


@pytest.fixture(scope="module")
def expected(folder, settings):
    with loaded(folder, threads=1, **settings) as model:
        return run_in_chunks(model.runner, TOKENS, chunk=1)


@pytest.fixture(scope="module")
def runner(folder, settings):
    with loaded(folder, threads=2, **settings) as model:
        yield model.runner


def test_any_number_of_rows(runner, expected):
    for chunk in [*range(1, 19), 31, 32, 33, 90]:
        np.testing.assert_array_equal(run_in_chunks(runner, TOKENS, chunk), expected)


@pytest.mark.parametrize("threads", [7, 64])
def test_more_threads_than_cores(folder, settings, expected, threads):
    with loaded(folder, threads=threads, speculation="off", **settings) as model:
        for chunk in 9, 90:
            np.testing.assert_array_equal(run_in_chunks(model.runner, TOKENS, chunk), expected)


def test_any_neighbours_pages_and_outputs(runner, expected):
    random = np.random.default_rng(1)
    pages, position, rows = random.permutation(64).tolist(), 0, []
    while position < len(TOKENS):
        part = TOKENS[position : position + random.integers(1, 12)]
        before = Segment(random_tokens(random.integers(1, 20)), 0, pages[10:20], outputs=0)
        after = Segment(random_tokens(random.integers(2, 20)), 0, pages[20:30], outputs=2)
        logits = runner.all_logits([before, Segment(part, position, pages, len(part)), after])
        rows.append(logits[:-2].copy())
        position += len(part)
    np.testing.assert_array_equal(np.vstack(rows), expected)


def test_free_slots_may_hold_nan(runner, expected):
    runner.memory.kept.data[:] = 0xFF
    np.testing.assert_array_equal(run_in_chunks(runner, TOKENS, 7), expected)


def test_a_pass_without_outputs_still_stores_its_keys(runner, expected):
    runner.memory.kept.data[:] = 0xFF
    assert len(runner.all_logits([Segment(TOKENS[:-1], 0, range(32), outputs=0)])) == 0
    last = runner.all_logits([Segment(TOKENS[-1:], len(TOKENS) - 1, range(32), outputs=1)])
    np.testing.assert_array_equal(last[0], expected[-1])
