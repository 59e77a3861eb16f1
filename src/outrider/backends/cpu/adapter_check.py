"""Compares freshly compiled LoRA kernels with the reference back end, on a made-up model."""

import sys
from dataclasses import replace

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.reference import ReferenceRunner
from outrider.backends.trial_models import OneMatmul, Trial, random_tensor
from outrider.jit.compiler import Library
from outrider.models.adapters import LowRank, adaptable_matrices
from outrider.weights.types import WeightType

_RANK, _TOLERANCE = 6, 2e-3


def check_adapters(library: Library) -> None:
    """Exit with a message if a kernel is wrong, in half floats or in full precision."""
    trial = Trial.of(OneMatmul(), WeightType.F32)
    [matrix], [segment] = adaptable_matrices(trial.architecture), trial.batch
    shapes = {"A": (_RANK, matrix.inputs), "B": (matrix.outputs, _RANK)}
    a, b = (random_tensor(name, shape, WeightType.F32).floats() for name, shape in shapes.items())
    batch, weights = [replace(segment, adapters=((0, 5.0),))], {matrix: LowRank(a, b)}
    reference = ReferenceRunner(trial.architecture, trial.tensors)
    reference.add_adapter(weights)
    capacity = replace(trial.capacity, has_adapters=True)
    trial = replace(trial, capacity=capacity, expected=reference.all_logits(batch))
    for quantization in "none", None:
        runner = trial_runner(CpuBackend(library, threads=1), trial, quantization)
        runner.add_adapter(weights)
        if not (error := trial.error_of(runner.all_logits(batch))) < _TOLERANCE:
            sys.exit(f"the self-check failed for LoRA, off by {error:.2g}")
