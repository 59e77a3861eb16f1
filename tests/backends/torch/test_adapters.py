"""LoRA on a device: with padding and graphs, and through Triton's matmul."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from outrider.backends.torch import by_row, model_runner
from outrider.backends.trial_models import Trial, random_tensor
from outrider.models.adapters import LowRank, adaptable_matrices
from outrider.models.specs import Matrix
from outrider.weights.types import WeightType
from tests.backends.torch.rig import CAPACITY, device_of, ragged_batches, reference_of, runner_of
from tests.support.running import ON_GPU, TORCH_DEVICE, relative_error

pytestmark = pytest.mark.torch_backend

FIRST, SECOND, BOTH = ((0, 3.0),), ((1, -2.0),), ((0, 0.5), (1, 4.0))
MIXES = [(FIRST, ()), ((), FIRST), (SECOND, FIRST), ((), ()), (BOTH, SECOND), (FIRST, ())]


@dataclass(frozen=True)
class GatedMlp:
    vocab_size, max_positions = 32, 8

    def forward(self, ops):
        x = ops.scale(ops.embed(Matrix("table", self.vocab_size, 64)), 8.0)
        gates, ups = ops.linears(x, Matrix("gate", 48, 64), Matrix("up", 48, 64))
        x = ops.linear(ops.activate(gates, "silu", ups), Matrix("down", 64, 48), residual=x)
        return ops.linear(ops.output_rows(x), Matrix("output", self.vocab_size, 64))


class ReplayingGraphs:
    """As in CUDA, a capture first runs the work, and a replay sees only what buffers hold."""

    def capture(self, work):
        work()
        return work


def with_adapters(runner):
    for rank in 3, 20:
        weights = {}
        for matrix in adaptable_matrices(GatedMlp()):
            shapes = (rank, matrix.inputs), (matrix.outputs, rank)
            pair = (random_tensor(f"{matrix}{each}", each, WeightType.F32) for each in shapes)
            weights[matrix] = LowRank(*(each.floats() for each in pair))
        runner.add_adapter(weights)
    return runner


def check(device, floats, tolerance):
    trial, capacity = Trial.of(GatedMlp(), WeightType.F32), replace(CAPACITY, has_adapters=True)
    runner = with_adapters(runner_of(trial, device, floats, replace(capacity, rows=16)))
    oracle = with_adapters(reference_of(trial))
    for mixes, plain in zip(MIXES, ragged_batches(*[(2, 3)] * 5, (5, 7)), strict=True):
        batch = [replace(each, adapters=mix) for each, mix in zip(plain, mixes, strict=True)]
        logits, expected = runner.all_logits(batch), oracle.all_logits(batch)
        assert relative_error(logits, expected) < tolerance
        assert (relative_error(oracle.all_logits(plain), expected) > 0.05) == any(mixes)
        np.testing.assert_array_equal(logits, np.vstack([runner.all_logits([s]) for s in batch]))
    return runner


@pytest.mark.parametrize("most_graphs", [1, 128])
def test_graphs_serve_other_scales_and_rows_up_to_their_limit(monkeypatch, most_graphs):
    monkeypatch.setattr(model_runner, "Graphs", ReplayingGraphs)
    monkeypatch.setattr(model_runner, "_MOST_ADAPTER_GRAPHS", most_graphs)
    runner = check(device_of(by_row, pads=True, has_graphs=True), WeightType.F32, 1e-5)
    assert len(runner._adapter_replays) == min(most_graphs, 4)


@pytest.mark.parametrize(("floats", "tolerance"), [(WeightType.F32, 1e-5), (WeightType.F16, 5e-3)])
def test_tritons_kernels(kernels, floats, tolerance):
    check(device_of(kernels, TORCH_DEVICE, pads=True, has_graphs=ON_GPU), floats, tolerance)
