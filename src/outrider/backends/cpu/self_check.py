"""Compares freshly compiled kernels with the reference back end, on made-up models."""

import sys
from dataclasses import replace

import numpy as np

from outrider.api.config import Quantization
from outrider.backends import reference
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.draw import draw
from outrider.backends.cpu.encoder_lane import EncoderLane
from outrider.backends.cpu.kernels.catalogue import COMMON_TYPES
from outrider.backends.cpu.model_runner import CpuRunner
from outrider.backends.cpu.packed_weights import PackedWeights, pack
from outrider.backends.cpu.weight_plan import CpuWeightPlan
from outrider.backends.extra_trial_models import EXTRA_TRIALS
from outrider.backends.pooling import PoolingInput
from outrider.backends.trial_models import (
    EveryOp,
    Gates,
    OneLayer,
    OneMatmul,
    OpsOfHeads,
    Recurrent,
    Trial,
    Windows,
)
from outrider.jit.compiler import Library
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.ffn.dense import Mlp
from outrider.models.inventory import Inventory
from outrider.models.layer import NormConfig
from outrider.models.ops import Architecture
from outrider.models.pooling.encoder import Encoder
from outrider.models.rope import RopeConfig, RopeScaling
from outrider.system.arrays import FloatArray
from outrider.weights.types import WeightType

_TOLERANCES: dict[Quantization | None, float] = {"none": 1e-4, None: 0.05}
_INT8_KV_TOLERANCE = 0.02
_INT16_TOLERANCE = 0.002
_RESUMED_ROWS = 3


def check(library: Library) -> None:
    """Exit with a message if any kernel is wrong."""
    backend = CpuBackend(library, threads=1)
    for kind in COMMON_TYPES:
        _compare(backend, OneMatmul(), kind)
    for architecture in OneLayer(), OpsOfHeads(), Windows(), Gates(), Recurrent():
        _compare(backend, architecture, WeightType.F32)
    for key, logits in enumerate(_compare(backend, EveryOp(), WeightType.F32)):
        if draw(library, logits, 1.0, -np.inf, key) != reference.draw(logits, 1.0, -np.inf, key):
            sys.exit("the self-check failed for the draw")


def check_extra(library: Library) -> None:
    """Exit with a message if any of the library's extra kernels is wrong."""
    backend = CpuBackend(library, threads=1)
    for architecture in EXTRA_TRIALS:
        _compare(backend, architecture(), WeightType.F32)


def check_type(library: Library, kind: WeightType) -> None:
    _compare(CpuBackend(library, threads=1), OneMatmul(), kind)


def check_encoder(library: Library) -> None:
    """Check an encoder whose heads end inside a vector, on a text of several chunks and passes."""
    rope = RopeConfig(size=26, theta=100.0, context=70, scaling=RopeScaling())
    encoder = Encoder(
        vocab_size=50,
        max_positions=70,
        token_types=1,
        hidden_size=52,
        layer_count=2,
        norm=NormConfig(1e-5, layer_norm=True),
        attention=GroupedQueryAttention(heads=2, kv_heads=2, head_size=26, rope=rope, scale=40.0),
        mlp=Mlp(inner_size=40, activation="gelu_erf", gated=False),
    )
    backend, trial = CpuBackend(library, threads=1), Trial.of(encoder, WeightType.F32)
    tokens, expected = np.array(trial.batch[0].tokens, np.int32), trial.expected[::23]
    texts = [PoolingInput(tokens, range(at, at + 1)) for at in range(0, len(tokens), 23)]
    for int16, tolerance in (False, _TOLERANCES["none"]), (True, _INT16_TOLERANCE):
        weights = _packed(backend, trial, None, int16)
        job = EncoderLane(backend.pool, encoder, weights, 4 * len(tokens), rows=60).run(texts)
        try:
            while True:
                next(job)
        except StopIteration as finished:
            error = replace(trial, expected=expected).error_of(np.array(finished.value))
        if not error < tolerance:
            sys.exit(f"the self-check failed for an encoder, off by {error:.2g}")


def trial_runner(backend: CpuBackend, trial: Trial, quantization: Quantization | None) -> CpuRunner:
    weights = _packed(backend, trial, quantization)
    return CpuRunner(backend.pool, trial.architecture, weights, trial.capacity)


def _packed(
    backend: CpuBackend, trial: Trial, quantization: Quantization | None, int16: bool = False
) -> PackedWeights:
    inventory = Inventory(trial.architecture)
    plan = CpuWeightPlan(
        backend.pool.library.isa, inventory, trial.tensors, quantization, int16=int16
    )
    return PackedWeights(plan, np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8))


def _compare(backend: CpuBackend, architecture: Architecture, kind: WeightType) -> FloatArray:
    name, trial = type(architecture).__name__, Trial.of(architecture, kind)
    for quantization, tolerance in _TOLERANCES.items():
        runner = trial_runner(backend, trial, quantization)
        logits = runner.all_logits(trial.batch).copy()
        rounding = _INT8_KV_TOLERANCE if runner.memory.format.int8 else 0
        if not (error := trial.error_of(logits)) < tolerance + rounding:
            sys.exit(f"the self-check failed for {name} in {kind.name}, off by {error:.2g}")
        resumed = trial.last_rows(_RESUMED_ROWS)
        if resumed[0].resumes and not np.array_equal(
            runner.all_logits(resumed), logits[-_RESUMED_ROWS:]
        ):
            sys.exit(f"the self-check failed for {name}, which differs when it is resumed")
        if isinstance(architecture, OneLayer) and not trial.is_exact_with_a_leaf(runner, logits):
            sys.exit("the self-check failed for a leaf")
    return trial.expected
