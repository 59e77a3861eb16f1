"""Quantized types in every place of a model: embeddings, stacks of heads, experts and shards."""

import numpy as np
import pytest

from outrider.backends.torch.codings import CODINGS
from outrider.backends.trial_models import Trial
from outrider.models.specs import Experts, Matrix, Routing
from outrider.weights.types import WeightType
from tests.backends.torch.parallel.rig import replies_of
from tests.backends.torch.rig import device_of, runner_of
from tests.support.checkpoints import write_folder
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    TORCH_DEVICE,
    loaded,
    random_tokens,
    reference_runner,
    relative_error,
    run_in_chunks,
)
from tests.weights.quantized_files import FORMATS, write_quantized

pytestmark = pytest.mark.torch_backend


class EveryMatrix:
    """Its second head begins inside a band of 16 outputs."""

    vocab_size, max_positions = 24, 6

    def forward(self, ops):
        x = ops.embed(Matrix("a", self.vocab_size, 512))
        heads = ops.linear_heads(x, Matrix("heads", 20, 256, experts=2))
        gate, up = (Matrix(name, 256, 512, experts=3) for name in "xy")
        experts = Experts(
            routing=Routing(experts=3, chosen=2),
            bias=None,
            gate=gate,
            up=up,
            down=Matrix("z", 512, 256, experts=3),
            activation="silu",
        )
        routed = ops.moe(x, ops.linear(x, Matrix("router", 3, 512)), experts)
        return ops.output_rows(ops.concat(heads, routed))


@pytest.mark.parametrize("kind", CODINGS, ids=lambda kind: kind.name)
def test_each_matrix_is_right_and_a_row_has_the_same_bits_alone(kind):
    trial = Trial.of(EveryMatrix(), kind)
    runner = runner_of(trial, device_of())
    logits = runner.all_logits(trial.batch).copy()
    assert trial.error_of(logits) < 1e-5
    np.testing.assert_array_equal(runner.all_logits(trial.last_rows(1)), logits[-1:])


def fp8_or_awq(source, path, name):
    return write_quantized(source, path, FORMATS[name], lambda m: "experts" in m or "_proj" in m)


def low_bits(source, path, name):
    return write_gguf(path.with_suffix(".gguf"), source, lambda _: WeightType[name])


@pytest.mark.parametrize(
    ("write", "name", "kind"),
    [
        (fp8_or_awq, "fp8-block", WeightType.FP8_G128),
        (fp8_or_awq, "awq", WeightType.INT4_G128),
        (low_bits, "IQ2_XS", WeightType.IQ2_XS),
    ],
)
def test_a_file_runs_as_stored_and_has_the_same_bits_on_two_ranks(tmp_path, write, name, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = write_folder(tmp_path / "floats", family="mixtral", num_local_experts=4, **sizes)
    path, tokens = write(source, tmp_path / "quantized", name), random_tokens(5)
    with loaded(path, backend="torch", device=TORCH_DEVICE, dtype="float32") as model:
        assert {pair for pair in model.plan.weights.conversions() if kind in pair} == {(kind, kind)}
        logits = run_in_chunks(model.runner, tokens)
    assert relative_error(logits, run_in_chunks(reference_runner(path), tokens)) < 1e-4
    assert replies_of(path, 1) == replies_of(path, 2)
