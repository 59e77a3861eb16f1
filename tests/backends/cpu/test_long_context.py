"""Attention over enough chunks for every split of the context to have several."""

import numpy as np
import pytest

from outrider.backends.cpu.kernels.attention import CHUNK
from outrider.backends.step import Segment
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.running import INSTRUCTION_SETS, loaded, random_tokens, run_in_chunks

TOKENS = random_tokens(6 * CHUNK + 9)
HEADS = {
    "one split": (32, 32),
    "two splits": (16, 16),
    "four splits": (6, 2),
    "a large group": (7, 1),
}

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


@pytest.fixture(scope="module", params=HEADS)
def folder(request, tmp_path_factory):
    heads, kv_heads = HEADS[request.param]
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 20}
    return write_folder(tmp_path_factory.mktemp("heads"), hidden_size=4 * heads, **shape)


def test_it_matches_transformers(folder, isa):
    with loaded(folder, quantization="none", instruction_set=isa, speculation="off") as model:
        actual = run_in_chunks(model.runner, TOKENS)
    np.testing.assert_allclose(actual, oracle_logits(folder, TOKENS), atol=1e-4)


def test_rows_and_threads_change_no_bit(folder, isa):
    with loaded(folder, instruction_set=isa, threads=1, speculation="off") as model:
        expected = run_in_chunks(model.runner, TOKENS, chunk=1)
    settings = {"threads": 3, "speculation": "off", "max_running_requests": 1}
    with loaded(folder, instruction_set=isa, **settings) as model:
        for chunk in (3, 5, 7, 17, 256):
            model.runner.memory.kept.data[:] = 0xFF
            np.testing.assert_array_equal(run_in_chunks(model.runner, TOKENS, chunk), expected)


def test_a_later_row_that_is_nan_spoils_none_before_it(folder, isa):
    with loaded(folder, quantization="none", instruction_set=isa, speculation="off") as model:
        runner = model.runner
        expected = run_in_chunks(runner, TOKENS[:70])
        for table in runner._batch._rope_tables.values():
            table[67] = np.nan
        actual = runner.all_logits([Segment(TOKENS[60:70], 60, range(32), outputs=10)])
    np.testing.assert_array_equal(actual[:7], expected[60:67])
    assert np.isnan(actual[7]).all()
