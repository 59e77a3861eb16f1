"""Matmuls of every native type, also on inputs that would show any overflow."""

from itertools import product

import numpy as np
import pytest

from outrider.api.errors import ModelError
from outrider.backends.cpu.format_table import panel_format
from outrider.backends.cpu.kernels.catalogue import COMMON_TYPES
from outrider.backends.trial_models import random_tensor
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import WeightType
from tests.backends.cpu.matmuls import (
    ROWS,
    SHAPE,
    assert_exact,
    assert_no_saturation,
    dequantize,
    extreme_weights,
    multiplier,
    on_whole_numbers,
    stored,
)
from tests.support.running import INSTRUCTION_SETS

# Each rare type takes seconds to compile, so these stand for the rest, one for each layout.
LOW_BIT = [WeightType[name] for name in ("Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_XS", "IQ1_M")]


def on_each_set(kinds):
    """Low-bit types run on the fastest set alone. `make test-absent` tries two on the others."""
    pairs = [*product(INSTRUCTION_SETS, kinds), *product(INSTRUCTION_SETS[:1], LOW_BIT)]
    ids = [f"{name}-{kind.name}" for name, kind in pairs]
    return pytest.mark.parametrize(("library", "kind"), pairs, ids=ids, indirect=["library"])


each_type = on_each_set([*COMMON_TYPES, WeightType.NVFP4])
each_quantized_type = on_each_set([*(k for k in COMMON_TYPES if k in SCHEMES), WeightType.NVFP4])


@each_type
def test_a_tile_is_the_decoded_matmul_within_the_rounding_and_the_same_at_any_height(library, kind):
    x, w = random_tensor("x", SHAPE, WeightType.F32), random_tensor("w", SHAPE, kind)
    inputs, weights = x.floats()[:ROWS], dequantize(w.rows(0, 96), kind).astype(float)
    multiply = multiplier(library, x, w)
    actual = multiply(ROWS)
    # A step is at most a block's largest pair over 127, and rounding is even within half a step.
    step = 2 * abs(inputs).max() / 127 if kind in SCHEMES else 1e-6
    deviations = step / np.sqrt(12) * np.linalg.norm(weights, axis=1)
    assert (abs(actual - inputs @ weights.T) < 4 * deviations).all()
    for rows in range(1, ROWS):
        np.testing.assert_array_equal(multiply(rows), actual[:rows])


@each_quantized_type
@pytest.mark.parametrize("quantization", [None, "none"])
def test_tiles_are_exact_on_whole_numbers(library, kind, quantization):
    multiply, x, weights = on_whole_numbers(library, kind, quantization)
    assert_exact(multiply(ROWS), x[:ROWS], weights)


@each_quantized_type
def test_the_largest_activations_side_by_side_do_not_saturate(library, kind):
    assert_no_saturation(library, kind)


@each_type
@pytest.mark.parametrize("quantization", [None, "none"])
def test_packing_rounds_no_weight(library, kind, quantization):
    """Read back from its panels as an embedding, each is what the gguf package decodes."""
    table = random_tensor("table", SHAPE, kind)
    expected = dequantize(table.rows(0, ROWS), kind)
    for first in range(0, 416 + 1, 83):
        identity = stored(WeightType.F32, np.eye(*SHAPE, first, dtype=np.float32))
        actual = multiplier(library, table, identity, quantization)(ROWS)
        np.testing.assert_array_equal(actual, expected[:, first : first + 96])


def with_exponents(exponents):
    blocks = extreme_weights(WeightType.MXFP4).reshape(96, -1, 17)
    blocks[:, :, 0] = np.resize(exponents, blocks.shape[:2])
    return blocks.reshape(96, -1)


def test_mxfp4_keeps_every_normal_scale_in_its_own_size(library):
    rows = with_exponents(np.arange(253))
    expected = dequantize(rows, WeightType.MXFP4)
    expected[np.repeat(rows[:, ::17] < 2, 32, axis=1)] = 0
    for first in range(0, 416 + 1, 83):
        identity = stored(WeightType.F32, np.eye(*SHAPE, first, dtype=np.float32))
        actual = multiplier(library, stored(WeightType.MXFP4, rows), identity)(ROWS)
        np.testing.assert_array_equal(actual, expected[:ROWS, first : first + 96])
    assert (
        panel_format(library.isa, WeightType.MXFP4, False).panel_bytes(2880) * 8
        == 4.25 * 2880 * library.isa.lanes
    )


@pytest.mark.parametrize("exponent", [253, 255])
def test_an_mxfp4_scale_that_overflows_or_means_nan_is_refused(library, exponent):
    w = stored(WeightType.MXFP4, with_exponents([120, exponent]))
    with pytest.raises(ModelError, match="holds NaN, infinity or too large"):
        multiplier(library, random_tensor("x", SHAPE, WeightType.F32), w)
