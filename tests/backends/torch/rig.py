"""The torch back end on any device, with any kernels."""

from types import SimpleNamespace

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from outrider.backends.reference import ReferenceProgram
from outrider.backends.torch import by_row
from outrider.backends.torch.device import Device
from outrider.backends.torch.draws import NoisyDraws
from outrider.backends.torch.program import TorchProgram
from outrider.backends.torch.weights import DTYPES, DeviceWeights, WeightPlan
from outrider.backends.trial_models import random_tensor
from outrider.core.backend import Capacity
from outrider.core.batch import Segment
from outrider.core.inventory import Inventory

CAPACITY = Capacity(rows=40, positions=64, pages=8)


def device_of(kernels=by_row, place="cpu", pads=False, has_graphs=False):
    return Device(place=torch.device(place), kernels=kernels, pads=pads, has_graphs=has_graphs)


def program_of(trial, device, floats=Type.F32, capacity=CAPACITY):
    plan = WeightPlan(Inventory(trial.architecture), trial.tensors, floats, None)
    weights = DeviceWeights(plan, device.place)
    return TorchProgram(
        device, NoisyDraws(device), trial.architecture, weights, capacity, DTYPES[floats]
    )


def weight_of(matrix, kind, floats, place):
    architecture = SimpleNamespace(forward=lambda ops: ops.linear(None, matrix))
    tensors = {matrix.name: random_tensor(matrix.name, (matrix.outputs, matrix.inputs), kind)}
    if bias := matrix.bias:
        tensors[bias.name] = random_tensor(bias.name, (bias.size,), Type.F32)
    plan = WeightPlan(Inventory(architecture), tensors, floats, None)
    return DeviceWeights(plan, torch.device(place)).groups[matrix,][0]


def reference_of(trial):
    return ReferenceProgram(trial.architecture, trial.tensors)


def ragged_batches(*lengths):
    """Two sequences that grow together by each pair of lengths. The second gives one output."""
    tokens, pages = np.random.default_rng(0).integers(0, 60, (2, 64)).tolist(), ([5, 1, 7], [0, 3])
    starts = [0, 0]
    for pair in lengths:
        outputs = pair[0], 1
        yield [
            Segment(tokens[i][starts[i] : starts[i] + pair[i]], starts[i], pages[i], outputs[i])
            for i in range(2)
        ]
        starts = [start + length for start, length in zip(starts, pair, strict=True)]
