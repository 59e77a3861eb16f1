"""Compares freshly compiled kernels with the reference back end, on made-up models."""

import sys

import numpy as np
from gguf import GGMLQuantizationType as Type

from outrider.backends import reference
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.packing import pack
from outrider.backends.cpu.program import CpuProgram
from outrider.backends.cpu.weight_plan import WeightPlan
from outrider.backends.trial_models import EveryOp, OneProduct, OpsOfHeads, Trial
from outrider.core.arrays import FloatArray
from outrider.core.config import Quantization
from outrider.core.inventory import Inventory
from outrider.core.ops import Architecture
from outrider.jit.compiler import Library
from outrider.weights.quantization import NATIVE_TYPES

_TOLERANCES: dict[Quantization | None, float] = {"none": 1e-4, None: 0.05}


def check(library: Library) -> None:
    """Exits with a message if any kernel is wrong."""
    backend = CpuBackend(library, threads=1)
    for kind in NATIVE_TYPES:
        _compare(backend, OneProduct(), kind)
    _compare(backend, OpsOfHeads(), Type.F32)
    for key, logits in enumerate(_compare(backend, EveryOp(), Type.F32)):
        if backend.draw(logits, 1.0, -np.inf, key) != reference.draw(logits, 1.0, -np.inf, key):
            sys.exit("the self-check failed for the draw")


def _compare(backend: CpuBackend, architecture: Architecture, kind: Type) -> FloatArray:
    inventory, trial = Inventory(architecture), Trial.of(architecture, kind)
    for quantization, tolerance in _TOLERANCES.items():
        plan = WeightPlan(backend.pool.library.isa, inventory, trial.tensors, quantization)
        weights = PackedWeights(plan, np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8))
        program = CpuProgram(backend.pool, architecture, weights, trial.capacity)
        if not (error := trial.error_of(program.run(trial.batch))) < tolerance:
            sys.exit(f"the self-check failed for {kind.name}, off by {error:.2g}")
    return trial.expected
