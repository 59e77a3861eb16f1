"""Matrix products of quantized weights, on inputs that would show any overflow."""

import gguf
import numpy as np
import pytest

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.packing import WeightPlan
from outrider.backends.cpu.program import CpuProgram
from outrider.core.backend import Capacity
from outrider.core.batch import Segment
from outrider.core.inventory import Inventory
from outrider.core.ops import Matrix
from outrider.jit.instruction_sets import choose
from outrider.weights.quantization import common_type, convert
from outrider.weights.tensor import StoredTensor
from tests.support.running import INSTRUCTION_SETS

Type = gguf.GGMLQuantizationType
SHAPE, ROWS = (96, 160), 40

pytestmark = pytest.mark.parametrize(
    "kind", [Type.Q8_0, Type.Q5_0, Type.Q4_0], ids=lambda t: t.name
)


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return choose(request.param)


class Product:
    vocab_size, max_positions = 96, 64

    def forward(self, ops):
        return ops.linear(ops.embed(Matrix("x", *SHAPE)), Matrix("w", *SHAPE))


def extreme_weights(kind):
    """Scales of one, and the first rows all of the largest and smallest codes."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (96, 5, size), np.uint8)
    blocks[:4] = np.array([0x80, 0x7F, 0xFF, 0x00], np.uint8)[:, None, None]
    blocks[..., :2] = np.ones(1, np.float16).view(np.uint8)
    return blocks.reshape(96, -1)


def stored(kind, rows):
    data = rows.tobytes()
    return StoredTensor(name="", type=kind, shape=SHAPE, read=lambda at, n: data[at : at + n])


def multiplier(isa, x, w, quantization=None):
    plan = WeightPlan(isa, Inventory(Product()), {"x": x, "w": w}, quantization)
    weights = np.frombuffer(b"".join(plan.pack(1, lambda _: None)), np.uint8)
    pool = CpuBackend(load_library(isa), 1).pool
    program = CpuProgram(pool, Product(), plan, weights, Capacity(rows=ROWS, positions=64, pages=4))
    return lambda rows: program.run([Segment(range(rows), 0, range(4), rows)])


@pytest.mark.parametrize("quantization", [None, "none"])
def test_tiles_are_exact_on_whole_numbers(isa, kind, quantization):
    """Each block's largest number and largest pair are 127, which leaves nothing to round."""
    x = np.random.default_rng(1).integers(-127, 128, SHAPE).astype(np.float32)
    x[0], x[1] = 127, -127
    x[:, ::32] = np.copysign(127, x[:, ::32])
    x[:, 1::2] = np.clip(x[:, 1::2], -127 - x[:, ::2], 127 - x[:, ::2])
    weights = extreme_weights(kind)
    multiply = multiplier(isa, stored(Type.F32, x), stored(kind, weights), quantization)
    for rows in range(1, ROWS + 1):
        np.testing.assert_array_equal(multiply(rows), x[:rows] @ gguf.dequantize(weights, kind).T)


def test_the_largest_activations_side_by_side_do_not_saturate(isa, kind):
    """Where pairs are bounded, each of these rounds from 63.5 to 64, which is the very limit."""
    x = np.full(SHAPE, 127, np.float32)
    x[1::2] = -127
    weights, bits = extreme_weights(kind), int(kind.name[1])
    rounded = x / 127 * (128 if isa.dots[bits].bounds_pairs else 127)
    multiply = multiplier(isa, stored(Type.F32, x), stored(kind, weights))
    np.testing.assert_array_equal(multiply(2), rounded[:2] @ gguf.dequantize(weights, kind).T)


@pytest.mark.parametrize("quantization", [None, "none"])
def test_an_embedding_is_read_back_from_its_panels(isa, kind, quantization):
    table, identity = extreme_weights(kind), np.eye(*SHAPE, 64, dtype=np.float32)
    multiply = multiplier(isa, stored(kind, table), stored(Type.F32, identity), quantization)
    np.testing.assert_array_equal(multiply(ROWS), gguf.dequantize(table, kind)[:ROWS, 64:])


def test_widening_loses_nothing(kind):
    narrow = extreme_weights(kind)
    for wider in (Type.Q5_0, Type.Q8_0):
        common = common_type([kind, wider])
        wide = convert(narrow, kind, common)
        assert common == max(kind, wider, key=lambda each: each.name)
        np.testing.assert_array_equal(gguf.dequantize(wide, common), gguf.dequantize(narrow, kind))
