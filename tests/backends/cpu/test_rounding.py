"""Under q8_0, the kernels lose about what the rounding of weights and activations must lose.

Random models magnify that loss, each by its own amount, so no fixed tolerance would say much.
"""

import gguf
import pytest

from outrider.backends.reference import ReferenceRunner
from outrider.models.registry import build_model
from tests.support.checkpoints import edit_json
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import (
    INSTRUCTION_SETS,
    cpu_logits,
    random_tokens,
    relative_error,
    run_in_chunks,
)
from tests.support.weight_files import opened

TOKENS = random_tokens(30)
# Every expert is chosen. Otherwise rounding now and then swaps one, which dwarfs all other errors.
CHANGES = {
    "gemma4 with shared layers": {},
    "gemma4_text with experts": {"top_k_experts": 6},
    "gpt_oss_mxfp4": {"num_experts_per_tok": 6},
    "qwen3.5 moe, text only": {"num_experts_per_tok": 6},
}


def rounded(x):
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    return gguf.dequantize(gguf.quantize(x, q8_0), q8_0)


class RoundingRunner(ReferenceRunner):
    def linear(self, x, matrix, residual=None):
        if matrix.role == "sensitive":
            return super().linear(x, matrix, residual)
        y = rounded(x) @ rounded(self._weight(matrix.name)).T + self._bias(matrix.bias)
        return y if residual is None else y + residual


@pytest.mark.parametrize("name", CHANGES)
def test_the_error_is_that_of_the_same_rounding_in_numpy(name, tmp_path):
    edit_json(MODERN_CASES[name].write(tmp_path) / "config.json", **CHANGES[name])
    model = build_model(opened(tmp_path))
    exact, in_numpy = (
        run_in_chunks(runner(model.decoder, model.tensors), TOKENS)
        for runner in (ReferenceRunner, RoundingRunner)
    )
    unavoidable = relative_error(in_numpy, exact)
    for isa in INSTRUCTION_SETS:
        settings = {"quantization": "q8_0", "instruction_set": isa, "speculation": "off"}
        error = relative_error(cpu_logits(tmp_path, TOKENS, **settings), exact)
        assert 0.5 < error / unavoidable < 1.6
