"""Logits against transformers."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.running import (
    INSTRUCTION_SETS,
    cpu_logits,
    random_tokens,
    reference_runner,
    relative_error,
    run_in_chunks,
)

VARIANTS = {
    "grouped queries": {},
    "tied, bfloat16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "sharded, float16": {"shard_size": "200KB", "dtype": torch.float16, "num_key_value_heads": 4},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "no whole blocks": {"hidden_size": 40, "intermediate_size": 75, "vocab_size": 301},
    "wide heads": {"head_dim": 100},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
}
TOKENS = random_tokens(70)


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("variant"), **VARIANTS[request.param])
    return folder, oracle_logits(folder, TOKENS)


def test_the_reference_matches(case):
    folder, expected = case
    np.testing.assert_allclose(run_in_chunks(reference_runner(folder), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_unquantized_kernels_match(case, isa):
    folder, expected = case
    actual = cpu_logits(folder, TOKENS, quantization="none", instruction_set=isa, threads=2)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(("quantization", "tolerance"), [("q8_0", 0.05), ("q4_0", 0.5)])
def test_quantized_kernels_stay_close(case, isa, quantization, tolerance):
    folder, expected = case
    actual = cpu_logits(folder, TOKENS, quantization=quantization, instruction_set=isa, threads=2)
    assert 1e-4 < relative_error(actual, expected) < tolerance
