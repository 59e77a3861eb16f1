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
from outrider.backends.trial_models import (
    EveryOp,
    Gates,
    OneProduct,
    OpsOfHeads,
    Recurrent,
    Trial,
    Windows,
)
from outrider.core.arrays import FloatArray
from outrider.core.config import Quantization
from outrider.core.inventory import Inventory
from outrider.core.ops import Architecture
from outrider.jit.compiler import Library
from outrider.weights.quantization import NATIVE_TYPES

_TOLERANCES: dict[Quantization | None, float] = {"none": 1e-4, None: 0.05}
_RESUMED_ROWS = 3


def check(library: Library) -> None:
    """Exits with a message if any kernel is wrong."""
    backend = CpuBackend(library, threads=1)
    for kind in NATIVE_TYPES:
        _compare(backend, OneProduct(), kind)
    for architecture in OpsOfHeads(), Windows(), Gates(), Recurrent():
        _compare(backend, architecture, Type.F32)
    for key, logits in enumerate(_compare(backend, EveryOp(), Type.F32)):
        if backend.draw(logits, 1.0, -np.inf, key) != reference.draw(logits, 1.0, -np.inf, key):
            sys.exit("the self-check failed for the draw")


def trial_program(
    backend: CpuBackend, trial: Trial, quantization: Quantization | None
) -> CpuProgram:
    inventory = Inventory(trial.architecture)
    plan = WeightPlan(backend.pool.library.isa, inventory, trial.tensors, quantization)
    weights = PackedWeights(plan, np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8))
    return CpuProgram(backend.pool, trial.architecture, weights, trial.capacity)


def _compare(backend: CpuBackend, architecture: Architecture, kind: Type) -> FloatArray:
    name, trial = type(architecture).__name__, Trial.of(architecture, kind)
    for quantization, tolerance in _TOLERANCES.items():
        program = trial_program(backend, trial, quantization)
        logits = program.run(trial.batch).copy()
        if not (error := trial.error_of(logits)) < tolerance:
            sys.exit(f"the self-check failed for {name} in {kind.name}, off by {error:.2g}")
        resumed = trial.last_rows(_RESUMED_ROWS)
        if resumed[0].resumes and not np.array_equal(program.run(resumed), logits[-_RESUMED_ROWS:]):
            sys.exit(f"the self-check failed for {name}, which differs when it is resumed")
    return trial.expected
