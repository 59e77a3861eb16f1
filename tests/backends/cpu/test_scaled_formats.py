"""The tiles of the types that hold FP8 and grouped integers."""

import numpy as np
import pytest

from outrider.backends.trial_models import random_tensor
from outrider.weights.quantization import decode
from outrider.weights.scaled_blocks import E4M3_VALUES, SCALED_SCHEMES, ScaledRows, pack_scaled
from outrider.weights.types import WeightType
from tests.backends.cpu.matmuls import ROWS, SHAPE, assert_exact, multiplier, stored

# The other three differ from these only in the length of their groups.
KINDS = WeightType.INT4_BF16, WeightType.INT4_G128, WeightType.INT8_G32, WeightType.FP8_G128
each_type = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


@each_type
def test_a_tile_is_the_decoded_matmul_within_the_rounding_and_the_same_at_any_height(library, kind):
    x, w = random_tensor("x", SHAPE, WeightType.F32), random_tensor("w", SHAPE, kind)
    inputs, weights = x.floats()[:ROWS], w.floats().astype(float)
    multiply = multiplier(library, x, w)
    actual = multiply(ROWS)
    step = 1e-6 if SCALED_SCHEMES[kind].is_float else 2 * abs(inputs).max() / 127
    assert (abs(actual - inputs @ weights.T) < 1.2 * step * np.linalg.norm(weights, axis=1)).all()
    for rows in range(1, ROWS):
        np.testing.assert_array_equal(multiply(rows), actual[:rows])


@each_type
def test_extreme_codes_and_zero_points_are_exact_on_whole_numbers(library, kind):
    scheme, random = SCALED_SCHEMES[kind], np.random.default_rng(0)
    groups, top = (96, 512 // kind.block_size), 2**scheme.bits - 1 - scheme.is_float
    codes = random.choice([0, top], (*groups, kind.block_size)).astype(np.uint8)
    codes[:2], codes[2:4] = top, 0
    zero_points = np.broadcast_to(np.resize(np.uint8([0, top, 3]), 96)[:, None], groups)
    scales = random.choice([-1, 1, 2], groups).astype(np.float32)
    rows = pack_scaled(ScaledRows(codes, scales, zero_points), kind)
    x = np.resize(np.float32([[127], [-127]]), (96, 1)) * np.resize(np.float32([1, 0]), 512)
    multiply = multiplier(library, stored(WeightType.F32, x), stored(kind, rows))
    assert_exact(multiply(2), x[:2], decode(rows, kind))


@each_type
@pytest.mark.parametrize("quantization", [None, "none"])
def test_packing_rounds_no_weight(library, kind, quantization):
    table = random_tensor("table", SHAPE, kind)
    for first in range(0, 416 + 1, 83):
        identity = stored(WeightType.F32, np.eye(*SHAPE, first, dtype=np.float32))
        actual = multiplier(library, table, identity, quantization)(ROWS)
        np.testing.assert_array_equal(actual, table.floats()[:ROWS, first : first + 96])


def test_every_two_fp8_codes_share_a_word_without_loss(library):
    kind, numbers = WeightType.FP8_G128, np.flatnonzero(np.isfinite(E4M3_VALUES)).astype(np.uint8)
    pairs = np.stack(np.meshgrid(numbers, numbers), axis=2)
    x = np.zeros(SHAPE, np.float32)
    for codes in np.resize(pairs, (17, 96, 80 // 2, 2)).reshape(17, 96, 80):
        for first in 0, 40:
            x[:40] = np.eye(40, 512, first)
            wide = np.pad(codes, ((0, 0), (0, 432))).reshape(96, 4, 128)
            rows = pack_scaled(ScaledRows(wide, np.ones((96, 4), np.float32), wide[..., 0]), kind)
            actual = multiplier(library, stored(WeightType.F32, x), stored(kind, rows))(40)
            np.testing.assert_array_equal(actual.T, E4M3_VALUES[codes[:, first : first + 40]])
