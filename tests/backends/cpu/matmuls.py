"""Runs one matmul on a library's kernels, with inputs that would show any overflow."""

import gguf
import numpy as np

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.format_table import panel_format
from outrider.backends.cpu.model_runner import CpuRunner
from outrider.backends.cpu.packed_weights import PackedWeights, pack
from outrider.backends.cpu.weight_plan import CpuWeightPlan
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Segment
from outrider.models.inventory import Inventory
from outrider.models.specs import Matrix
from outrider.weights.blocks import SCHEMES, write_halves
from outrider.weights.quantization import decode
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

SHAPE, ROWS = (96, 512), 40


class Matmul:
    vocab_size, max_positions = 96, 64

    def forward(self, ops):
        return ops.linear(ops.embed(Matrix("x", *SHAPE)), Matrix("w", *SHAPE))


def dequantize(rows, kind):
    if kind == WeightType.NVFP4:  # whose layout is not GGUF's
        return decode(rows, kind)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind.name])


def extreme_weights(kind):
    """Scales of one, and the first rows all of the largest and smallest codes and multipliers."""
    size, block_bytes = kind.block_size, kind.block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, (96, 512 // size, block_bytes), np.uint8)
    blocks[:4] = np.array([0x80, 0x7F, 0xFF, 0x00], np.uint8)[:, None, None]
    if kind == WeightType.NVFP4:
        blocks[:, :, 0] = 0x40  # two, since its levels count in halves
        return np.hstack([np.ones((96, 2), np.float32).view(np.uint8), blocks.reshape(96, -1)])
    scheme = SCHEMES[kind]
    ones = np.full((1, 1 + scheme.has_minimums), 1 / scheme.unit, np.float16).view(np.uint8)
    write_halves(blocks.reshape(-1, block_bytes), kind, 128 if scheme.has_exponents else ones)
    return blocks.reshape(96, -1)


def stored(kind, rows):
    data = rows.tobytes()
    return StoredTensor(name="", type=kind, shape=SHAPE, read=lambda at, n: data[at : at + n])


def multiplier(library, x, w, quantization=None):
    plan = CpuWeightPlan(library.isa, Inventory(Matmul()), {"x": x, "w": w}, quantization)
    assert set(plan.types) == {x.type, w.type}
    weights = np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8)
    pool = CpuBackend(library, 1).pool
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


def on_whole_numbers(library, kind, quantization=None):
    """Each block's largest number and largest pair are 127, which leaves nothing to round."""
    x = np.random.default_rng(1).integers(-127, 128, SHAPE).astype(np.float32)
    x[0], x[1] = 127, -127
    x[:, ::16] = np.copysign(127, x[:, ::16])
    x[:, 1::2] = np.clip(x[:, 1::2], -127 - x[:, ::2], 127 - x[:, ::2])
    weights = extreme_weights(kind)
    multiply = multiplier(library, stored(WeightType.F32, x), stored(kind, weights), quantization)
    return multiply, x, dequantize(weights, kind)


def assert_no_saturation(library, kind):
    """Where pairs are bounded, each of these rounds from 63.5 to 64, which is the very limit."""
    x, isa = np.full(SHAPE, 127, np.float32), library.isa
    x[1::2] = -127
    weights, dot = extreme_weights(kind), isa.dots[panel_format(isa, kind, False).dot_bits]
    rounded = x / 127 * (128 if dot.bounds_pairs else 127)
    multiply = multiplier(library, stored(WeightType.F32, x), stored(kind, weights))
    assert_exact(multiply(2), rounded[:2], dequantize(weights, kind))
