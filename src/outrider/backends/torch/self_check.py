"""Compares a device with the reference back end, on made-up models, before it serves."""

import logging
from dataclasses import replace

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from outrider.backends import reference, trial_models
from outrider.backends.torch.device import Device
from outrider.backends.torch.program import TorchProgram
from outrider.backends.torch.weights import DTYPES, DeviceWeights, WeightPlan
from outrider.backends.trial_models import Trial
from outrider.core.arrays import FloatArray
from outrider.core.errors import ConfigError, first_line
from outrider.core.inventory import Inventory

logger = logging.getLogger(__name__)

_TOLERANCES = {Type.F32: 1e-4, Type.F16: 0.05, Type.BF16: 0.1}
_DRAWS = 8


def checked(device: Device, floats: Type) -> Device:
    """The same device, without graphs if they do not give exactly what eager running gives."""
    eager = replace(device, has_graphs=False)
    trials = [Trial.of(trial_models.OneProduct(), kind) for kind in (Type.Q8_0, Type.Q4_0)]
    trials += [
        Trial.of(each, Type.F32) for each in (trial_models.OpsOfHeads(), trial_models.EveryOp())
    ]
    for trial in trials:
        logits = run_trial(eager, trial, floats)
        if not (error := trial.error_of(logits)) < _TOLERANCES[floats]:
            raise _failure(f"{type(trial.architecture).__name__} is off by {error:.2g}")
        if device.has_graphs and (problem := _problem_of_graphs(device, trial, floats, logits)):
            logger.warning("Running without CUDA graphs, which is slower: %s", problem)
            device = eager
    for key, row in enumerate(logits[:_DRAWS]):
        with device.current():
            token = device.kernels.draw(torch.tensor(row, device=device.place), 1.0, -np.inf, key)
        if token != reference.draw(row, 1.0, -np.inf, key):
            raise _failure("a draw differs")
    return device


def run_trial(device: Device, trial: Trial, floats: Type) -> FloatArray:
    plan = WeightPlan(Inventory(trial.architecture), trial.tensors, floats, None)
    weights = DeviceWeights(plan, device.place)
    program = TorchProgram(device, trial.architecture, weights, trial.capacity, DTYPES[floats])
    return program.run(trial.batch)


def _problem_of_graphs(device: Device, trial: Trial, floats: Type, eager: FloatArray) -> str | None:
    try:
        same = np.array_equal(run_trial(device, trial, floats), eager)
    except RuntimeError as error:
        return first_line(error)
    return None if same else "their results differ from those without"


def _failure(what: str) -> ConfigError:
    return ConfigError(f"the torch back end failed its self-check ({what}); use --backend cpu")
