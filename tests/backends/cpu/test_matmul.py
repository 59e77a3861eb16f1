"""Matmuls of every native type, also on inputs that would show any overflow."""

import gguf
import numpy as np
import pytest

from outrider.api.errors import ModelError
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.formats import panel_format
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.model_runner import CpuRunner
from outrider.backends.cpu.packed_weights import PackedWeights, pack
from outrider.backends.cpu.weight_plan import CpuWeightPlan
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Segment
from outrider.backends.trial_models import random_tensor
from outrider.jit.instruction_sets import choose
from outrider.models.inventory import Inventory
from outrider.models.ops import Matrix
from outrider.weights.blocks import SCHEMES, unpack
from outrider.weights.quantization import NATIVE_TYPES, decode
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType
from tests.support.running import INSTRUCTION_SETS

SHAPE, ROWS = (96, 512), 40

each_type = pytest.mark.parametrize("kind", NATIVE_TYPES, ids=lambda kind: kind.name)
each_quantized_type = pytest.mark.parametrize("kind", SCHEMES, ids=lambda kind: kind.name)


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return choose(request.param)


class Matmul:
    vocab_size, max_positions = 96, 64

    def forward(self, ops):
        return ops.linear(ops.embed(Matrix("x", *SHAPE)), Matrix("w", *SHAPE))


def dequantize(rows, kind):
    if kind == WeightType.NVFP4:  # whose layout is not GGUF's
        return decode(rows, kind)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind.name])


def extreme_weights(kind):
    """Halves of one, and the first rows all of the largest and smallest codes and multipliers."""
    size, block_bytes = kind.block_size, kind.block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, (96, 512 // size, block_bytes), np.uint8)
    blocks[:4] = np.array([0x80, 0x7F, 0xFF, 0x00], np.uint8)[:, None, None]
    if kind == WeightType.NVFP4:
        blocks[:, :, 0] = 0x40  # two, since its levels count in halves
        return np.hstack([np.ones((96, 2), np.float32).view(np.uint8), blocks.reshape(96, -1)])
    halves = unpack(blocks, kind).halves
    ones = np.ones(halves.shape[1] // 2, np.float16).view(np.uint8)
    halves[:] = 128 if SCHEMES[kind].has_exponents else ones
    return blocks.reshape(96, -1)


def stored(kind, rows):
    data = rows.tobytes()
    return StoredTensor(name="", type=kind, shape=SHAPE, read=lambda at, n: data[at : at + n])


def multiplier(isa, x, w, quantization=None):
    plan = CpuWeightPlan(isa, Inventory(Matmul()), {"x": x, "w": w}, quantization)
    assert set(plan.types) == {x.type, w.type}
    weights = np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8)
    pool = CpuBackend(load_library(isa), 1).pool
    runner = CpuRunner(
        pool, Matmul(), PackedWeights(plan, weights), Capacity(rows=ROWS, positions=64, pages=4)
    )
    return lambda rows: runner.all_logits([Segment(range(rows), 0, range(4), rows)]).copy()


def assert_exact(actual, x, weights):
    """Exactly equal where float32 can hold every partial sum, and else to its last few bits."""
    x, weights = x.astype(float), weights.astype(float)
    largest_sums = abs(x) @ abs(weights).T
    tolerance = np.where(largest_sums < 2**23, 0, 1e-6 * largest_sums)
    assert (abs(actual - x @ weights.T) <= tolerance).all()


@each_type
def test_a_tile_is_the_decoded_matmul_within_the_rounding_and_the_same_at_any_height(isa, kind):
    x, w = random_tensor("x", SHAPE, WeightType.F32), random_tensor("w", SHAPE, kind)
    inputs, weights = x.floats()[:ROWS], dequantize(w.rows(0, 96), kind).astype(float)
    multiply = multiplier(isa, x, w)
    actual = multiply(ROWS)
    # A step is at most a block's largest pair over 127, and rounding is even within half a step.
    step = 2 * abs(inputs).max() / 127 if kind in SCHEMES else 1e-6
    deviations = step / np.sqrt(12) * np.linalg.norm(weights, axis=1)
    assert (abs(actual - inputs @ weights.T) < 4 * deviations).all()
    for rows in range(1, ROWS):
        np.testing.assert_array_equal(multiply(rows), actual[:rows])


@each_quantized_type
@pytest.mark.parametrize("quantization", [None, "none"])
def test_tiles_are_exact_on_whole_numbers(isa, kind, quantization):
    """Each block's largest number and largest pair are 127, which leaves nothing to round."""
    x = np.random.default_rng(1).integers(-127, 128, SHAPE).astype(np.float32)
    x[0], x[1] = 127, -127
    x[:, ::16] = np.copysign(127, x[:, ::16])
    x[:, 1::2] = np.clip(x[:, 1::2], -127 - x[:, ::2], 127 - x[:, ::2])
    weights = extreme_weights(kind)
    multiply = multiplier(isa, stored(WeightType.F32, x), stored(kind, weights), quantization)
    assert_exact(multiply(ROWS), x[:ROWS], dequantize(weights, kind))


@each_quantized_type
def test_the_largest_activations_side_by_side_do_not_saturate(isa, kind):
    """Where pairs are bounded, each of these rounds from 63.5 to 64, which is the very limit."""
    x = np.full(SHAPE, 127, np.float32)
    x[1::2] = -127
    weights, dot = extreme_weights(kind), isa.dots[panel_format(isa, kind, False).dot_bits]
    rounded = x / 127 * (128 if dot.bounds_pairs else 127)
    multiply = multiplier(isa, stored(WeightType.F32, x), stored(kind, weights))
    assert_exact(multiply(2), rounded[:2], dequantize(weights, kind))


@each_type
@pytest.mark.parametrize("quantization", [None, "none"])
def test_packing_rounds_no_weight(isa, kind, quantization):
    """Read back from its panels as an embedding, each is what the gguf package decodes."""
    table = random_tensor("table", SHAPE, kind)
    expected = dequantize(table.rows(0, ROWS), kind)
    for first in range(0, 416 + 1, 83):
        identity = stored(WeightType.F32, np.eye(*SHAPE, first, dtype=np.float32))
        actual = multiplier(isa, table, identity, quantization)(ROWS)
        np.testing.assert_array_equal(actual, expected[:, first : first + 96])


def with_exponents(exponents):
    blocks = extreme_weights(WeightType.MXFP4).reshape(96, -1, 17)
    blocks[:, :, 0] = np.resize(exponents, blocks.shape[:2])
    return blocks.reshape(96, -1)


def test_mxfp4_keeps_every_normal_scale_in_its_own_size(isa):
    rows = with_exponents(np.arange(253))
    expected = dequantize(rows, WeightType.MXFP4)
    expected[np.repeat(rows[:, ::17] < 2, 32, axis=1)] = 0
    for first in range(0, 416 + 1, 83):
        identity = stored(WeightType.F32, np.eye(*SHAPE, first, dtype=np.float32))
        actual = multiplier(isa, stored(WeightType.MXFP4, rows), identity)(ROWS)
        np.testing.assert_array_equal(actual, expected[:ROWS, first : first + 96])
    assert (
        panel_format(isa, WeightType.MXFP4, False).panel_bytes(2880) * 8 == 4.25 * 2880 * isa.lanes
    )


@pytest.mark.parametrize("exponent", [253, 255])
def test_an_mxfp4_scale_that_overflows_or_means_nan_is_refused(isa, exponent):
    w = stored(WeightType.MXFP4, with_exponents([120, exponent]))
    with pytest.raises(ModelError, match="holds NaN, infinity or too large"):
        multiplier(isa, random_tensor("x", SHAPE, WeightType.F32), w)
