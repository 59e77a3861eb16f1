"""Attention's peak is raised only by scores far above it, which must change nothing."""

from dataclasses import dataclass

import numpy as np
import pytest

from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.trial_models import Trial
from outrider.models.specs import AttentionSpec, Matrix, Rope, Vector
from outrider.weights.types import WeightType


@dataclass
class SharpAttention:
    """Each of the four splits gets three chunks. Scores have a deviation of `scale / 11`."""

    scale: float
    vocab_size, max_positions = 768, 768

    def forward(self, ops):
        queries, keys, values = (ops.embed(Matrix(name, 768, 32)) for name in "qkv")
        shape = {"heads": 1, "kv_heads": 1, "head_size": 32, "rope": Rope((0.0,) * 16)}
        layer = AttentionSpec(layer=0, scale=self.scale, sinks=Vector("sinks", 1), **shape)
        return ops.output_rows(ops.attend(queries, keys, values, layer))


@pytest.mark.parametrize("scale", [50, 200, 2000], ids=["within the slack", "around", "far past"])
def test_late_high_scores_are_right_and_the_same_in_any_batch(alone, scale):
    trial = Trial.of(SharpAttention(scale), WeightType.F32)
    runner = trial_runner(alone, trial, "none")
    whole = runner.all_logits(trial.batch).copy()
    np.testing.assert_allclose(whole, trial.expected, atol=1e-4)
    for rows in 1, 5, 100:
        np.testing.assert_array_equal(runner.all_logits(trial.last_rows(rows)), whole[-rows:])
