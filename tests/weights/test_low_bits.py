"""The codes and scales of every GGUF type give back what the gguf package decodes."""

import gguf
import numpy as np
import pytest

from outrider.backends.cpu.format_table import panel_format
from outrider.backends.trial_models import random_tensor
from outrider.jit.instruction_sets import FASTEST_FIRST
from outrider.weights.blocks import SCHEMES, unpack
from outrider.weights.low_bits import LOW_BIT_SCHEMES
from outrider.weights.types import WeightType

KINDS = [*LOW_BIT_SCHEMES, WeightType.Q4_1, WeightType.Q5_1]
each_type = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


@each_type
def test_unpacking_keeps_every_bit(kind):
    rows, scheme = random_tensor("w", (32, 512), kind).rows(0, 32), SCHEMES[kind]
    parts = unpack(rows, kind)
    factors = parts.halves.view(np.float16).astype(np.float32)[:, None] * np.float32(scheme.unit)
    if scheme.nested:
        factors = factors * parts.multipliers.view(np.int8).reshape(
            len(factors), -1, factors.shape[2]
        )
    codes = parts.codes.view(np.int8).reshape(len(factors), -1, scheme.block)
    levels = np.array(scheme.levels, np.int8)[codes] if scheme.levels else codes - scheme.zero_point
    weights = levels * factors[..., :1] - (factors[..., 1:] if scheme.has_minimums else 0)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind.name])
    np.testing.assert_array_equal(weights.reshape(32, 512), expected)


@each_type
def test_panels_are_at_most_a_quarter_larger_than_the_file(kind):
    """TQ1_0 has five weights to a byte, and runs as TQ2_0 does, with four."""
    rows = random_tensor("w", (32, 512), kind).rows(0, 32)
    for isa in FASTEST_FIRST.values():
        panels = panel_format(isa, kind, full_precision=False)
        size = len(panels.pack(rows)[0])
        assert size == panels.panel_bytes(512) * 32 // isa.lanes
        assert size <= rows.size * (1.4 if kind == WeightType.TQ1_0 else 1.25)


@each_type
def test_a_damaged_scale_shows_when_it_is_packed(kind):
    rows = np.full((32, kind.bytes_of(256)), 0xFF, np.uint8)
    _, magnitudes = panel_format(FASTEST_FIRST["avx2"], kind, full_precision=False).pack(rows)
    assert not np.isfinite(magnitudes).any()
