"""The torch back end on any device, with any kernels."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from outrider.backends.model_runner import Capacity
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.backends.torch import by_row
from outrider.backends.torch.device import Device
from outrider.backends.torch.model_runner import TorchRunner
from outrider.backends.torch.weights import DTYPES, DeviceWeights, TorchWeightPlan
from outrider.backends.trial_models import random_tensor
from outrider.models.inventory import Inventory
from outrider.models.specs import AttentionSpec, DeltaRule, Matrix, Rope, Vector
from outrider.weights.types import WeightType

CAPACITY = Capacity(rows=40, positions=64, pages=8, window_pages=9, state_checkpoints=3)


@dataclass(frozen=True)
class Hybrid:
    """A recurrent layer and a window of any size, and so nothing in the pages that are kept."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    head_size: int = 16
    tiled: bool = False
    lower_bound: float | None = None
    vocab_size, max_positions = 64, 37

    def forward(self, ops):
        heads, inner = self.value_heads, self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + inner
        decays = heads * (self.key_size if self.lower_bound else 1)
        rule = DeltaRule(
            layer=0,
            key_heads=self.key_heads,
            value_heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
            length=4,
            convolution=Vector("taps", 4 * channels),
            decay=Vector("decay", heads),
            forgetting_bias=Vector("bias", decays),
            tiled=self.tiled,
            lower_bound=self.lower_bound,
        )
        window = AttentionSpec(
            layer=1,
            heads=2,
            kv_heads=1,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            rope=Rope((0.5,) * 4),
            window=7,
            windowed=True,
            sinks=Vector("sinks", 2),
        )
        x = ops.scale(ops.embed(Matrix("a", self.vocab_size, 64)), 8.0)
        widths = channels, decays, heads, 2 * self.head_size, self.head_size, self.head_size
        parts = ops.linears(x, *(Matrix(f"m{i}", width, 64) for i, width in enumerate(widths)))
        recurred = ops.norm_heads(
            ops.gated_delta_rule(*parts[:3], rule), Vector("gain", inner), 1e-12
        )
        attended = ops.scale(ops.attend(*parts[3:], window), 0.25)
        return ops.output_rows(ops.concat(recurred, attended))


def device_of(kernels=by_row, place="cpu", pads=False, has_graphs=False):
    return Device(place=torch.device(place), kernels=kernels, pads=pads, has_graphs=has_graphs)


def runner_of(trial, device, floats=WeightType.F32, capacity=CAPACITY):
    plan = TorchWeightPlan(Inventory(trial.architecture), trial.tensors, floats, None)
    weights = DeviceWeights(plan, device.place)
    return TorchRunner(device, trial.architecture, weights, capacity, DTYPES[floats])


def spoiled(runner):
    """With NaN wherever nothing has been stored, even in the spare pages."""
    for stored in (*runner._pages.of.values(), *runner._pages.state_checkpoints.values()):
        stored.fill_(torch.nan if stored.is_floating_point() else -1)
    return runner


def weight_of(matrix, kind, floats, place, given=None):
    architecture = SimpleNamespace(forward=lambda ops: ops.linear(None, matrix))
    shape = matrix.outputs, matrix.inputs
    tensors = {each.name: random_tensor(each.name, shape, kind) for each in matrix.parts()}
    if bias := matrix.bias:
        tensors[bias.name] = random_tensor(bias.name, (bias.size,), WeightType.F32)
    plan = TorchWeightPlan(Inventory(architecture), given or tensors, floats, None)
    return DeviceWeights(plan, torch.device(place)).groups[matrix,][0]


def reference_of(trial):
    return ReferenceRunner(trial.architecture, trial.tensors)


def ragged_batches(*lengths):
    """Two sequences that grow together by each pair of lengths. The second gives one output."""
    tokens, pages = np.random.default_rng(0).integers(0, 24, (2, 64)).tolist(), ([5, 1, 7], [0, 3])
    starts, window_table = [0, 0], ([2, 8, 0], [7, 4])
    for pair in lengths:
        outputs = pair[0], 1
        yield [
            Segment(
                tokens[i][start : start + pair[i]],
                start,
                pages[i],
                outputs[i],
                window_table[i],
                anchor=start or 1,
            )
            for i, start in enumerate(starts)
        ]
        starts = [start + length for start, length in zip(starts, pair, strict=True)]
