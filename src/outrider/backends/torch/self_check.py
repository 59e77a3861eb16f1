"""Compares a device with the reference back end, on made-up models, before it serves."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from outrider.api.errors import ConfigError, first_line
from outrider.backends import reference, trial_models
from outrider.backends.extra_trial_models import EXTRA_TRIALS, uses_extra_ops
from outrider.backends.host_sampling import HostLogits
from outrider.backends.row_sampling import Bias, Cutoffs, Penalties, RowSampling
from outrider.backends.torch.codings import CODINGS
from outrider.backends.torch.device import Device
from outrider.backends.torch.logits import DeviceLogits
from outrider.backends.torch.model_runner import TorchRunner
from outrider.backends.torch.weights import DTYPES, DeviceWeights, TorchWeightPlan
from outrider.backends.trial_models import Trial
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture
from outrider.system.arrays import FloatArray
from outrider.weights.types import WeightType

logger = logging.getLogger(__name__)

_TOLERANCES = {WeightType.F32: 1e-4, WeightType.F16: 0.05, WeightType.BF16: 0.1}
_SAMPLED_ROWS, _SAMPLED_VOCAB = 8, 5000
_TILE_ROWS = (32, 64, 128, 256)
_OF_ALL_MODELS = (
    trial_models.OpsOfHeads,
    trial_models.EveryOp,
    trial_models.Gates,
    trial_models.Windows,
    trial_models.Recurrent,
)
_RESUMABLE = (
    trial_models.EveryOp,  # whose rows are many enough for the other way to run attention
    trial_models.Windows,
    trial_models.Recurrent,
    *EXTRA_TRIALS,
)
_RESUMED_ROWS = 3


@cache
def checked(device: Device, floats: WeightType) -> Device:
    """Return the device, without CUDA graphs unless they give exactly the eager results."""
    eager = replace(device, has_graphs=False)
    trials = [Trial.of(trial_models.OneLayer(), floats)]
    trials += [Trial.of(each(), WeightType.F32) for each in _OF_ALL_MODELS]
    for trial in trials:
        logits = _checked_logits(eager, trial, floats)
        if isinstance(trial.architecture, trial_models.OneLayer):
            _require_same_in_any_tile(eager, trial, floats)
        if device.has_graphs and (problem := _problem_of_graphs(device, trial, floats, logits)):
            logger.warning("Running without CUDA graphs, which is slower: %s", problem)
            device = eager
    require_samples_as_on_the_host(device)
    return device


def require_own_kernels_right(
    device: Device, floats: WeightType, model: Architecture, types: Iterable[WeightType] = ()
) -> None:
    """Check the kernels that only some models use, so that the others need not compile them."""
    quantized = [kind for kind in types if kind in CODINGS]
    trials = [Trial.of(trial_models.OneMatmul(), kind) for kind in quantized]
    if uses_extra_ops(model):
        trials += [Trial.of(each(), WeightType.F32) for each in EXTRA_TRIALS]
    for trial in trials:
        _checked_logits(replace(device, has_graphs=False), trial, floats)


def _checked_logits(device: Device, trial: Trial, floats: WeightType) -> FloatArray:
    name, runner = type(trial.architecture).__name__, _runner(device, trial, floats)
    logits = runner.all_logits(trial.batch)
    tolerance = _TOLERANCES[WeightType.BF16 if device.int8_kv else floats]
    if not (error := trial.error_of(logits)) < tolerance:
        raise failure(f"{name} is off by {error:.2g}")
    if isinstance(trial.architecture, _RESUMABLE):
        again = runner.all_logits(trial.last_rows(_RESUMED_ROWS))
        if not np.array_equal(again, logits[-_RESUMED_ROWS:]):
            raise failure(f"{name} depends on where it resumes")
    return logits


def run_trial(device: Device, trial: Trial, floats: WeightType) -> FloatArray:
    return _runner(device, trial, floats).all_logits(trial.batch)


def _runner(
    device: Device, trial: Trial, floats: WeightType, rows: int | None = None
) -> TorchRunner:
    capacity = replace(trial.capacity, rows=rows or trial.capacity.rows)
    plan = TorchWeightPlan(Inventory(trial.architecture), trial.tensors, floats, None)
    weights = DeviceWeights(plan, device.place)
    return TorchRunner(device, trial.architecture, weights, capacity, DTYPES[floats])


def _require_same_in_any_tile(device: Device, trial: Trial, floats: WeightType) -> None:
    """Check that kernels add in one order for any number of rows, which a compiler could change."""
    runner = _runner(device, trial, floats, max(_TILE_ROWS))
    [whole] = trial.batch
    rows = [replace(whole, tokens=[t], start=at, outputs=1) for at, t in enumerate(whole.tokens)]
    alone = np.vstack([runner.all_logits([row]) for row in rows])
    for count in (n // len(rows) for n in _TILE_ROWS):
        if not np.array_equal(runner.all_logits([whole] * count), np.vstack([alone] * count)):
            raise failure("a result depends on the number of rows")
    if not trial.is_exact_with_a_leaf(runner, alone):
        raise failure("a leaf's result differs from a draft token's")


def require_samples_as_on_the_host(device: Device) -> None:
    logits = np.random.default_rng(0).normal(0, 3, (_SAMPLED_ROWS, _SAMPLED_VOCAB)).astype("f")
    seen = np.arange(0, _SAMPLED_VOCAB, 7)
    run = [
        RowSampling(
            row=row,
            vocab_size=_SAMPLED_VOCAB,
            biases=[Bias(seen + 1)],
            penalties=Penalties(seen, seen[:row], repetition=1.5, frequency=0.5, presence=0.5),
            grammar_mask=b"\xee" * _SAMPLED_VOCAB if row % 3 else None,
            cutoffs=Cutoffs(top_k=40 * (row % 2), top_p=0.9, min_p=0.01, temperature=1.0),
            temperature=float(row > 0),
            noise_key=row,
            logprobs=3,
        )
        for row in range(_SAMPLED_ROWS)
    ]
    samples = DeviceLogits(device, device.upload(logits)).sample(run)
    expected = HostLogits(logits, reference.draw).sample(run)
    for ours, theirs in zip(samples, expected, strict=True):
        same_top = np.allclose(ours.top_logprobs, theirs.top_logprobs, rtol=0, atol=1e-4)
        if ours.token != theirs.token or not same_top:
            raise failure("a sample differs")


def _problem_of_graphs(
    device: Device, trial: Trial, floats: WeightType, eager: FloatArray
) -> str | None:
    try:
        same = np.array_equal(run_trial(device, trial, floats), eager)
    except RuntimeError as error:
        return first_line(error)
    return None if same else "their results differ from those without"


def failure(what: str) -> ConfigError:
    return ConfigError(f"the torch back end failed its self-check ({what}); use --backend cpu")
