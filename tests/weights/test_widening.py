"""Types under four bits keep their values as Q6_K, by the gguf package's own reading of both."""

import numpy as np
import pytest

from outrider.weights.blocks import unpack
from outrider.weights.quantization import convert, decode, running_type
from outrider.weights.types import WeightType

NARROW = [
    kind for kind in WeightType if kind != WeightType.Q6_K == running_type(kind, None, "body")
]


def random_rows(kind, smallest=1e-4, largest=1.0):
    """Random blocks whose largest weight lies between the two, four to a row."""
    blocks = np.random.default_rng(0).integers(0, 256, (2000, kind.block_bytes), np.uint8)
    sizes = abs(decode(blocks, kind)).max(axis=1)
    return blocks[(smallest < sizes) & (sizes < largest)][:40].reshape(10, -1)


def test_q3_k_keeps_every_bit():
    rows = random_rows(WeightType.Q3_K, 0, np.inf)
    widened = convert(rows, WeightType.Q3_K, WeightType.Q6_K)
    np.testing.assert_array_equal(decode(widened, WeightType.Q6_K), decode(rows, WeightType.Q3_K))


@pytest.mark.parametrize("kind", NARROW, ids=lambda kind: kind.name)
def test_no_weight_moves_by_a_sixtieth_of_the_largest_near_it(kind):
    rows = random_rows(kind)
    stored = decode(rows, kind).reshape(-1, 256)
    widened = decode(convert(rows, kind, WeightType.Q6_K), WeightType.Q6_K).reshape(-1, 256)
    assert (abs(widened - stored) <= abs(stored).max(axis=1, keepdims=True) / 60 + 3e-8).all()


@pytest.mark.parametrize("kind", NARROW, ids=lambda kind: kind.name)
def test_zeros_stay_and_a_damaged_scale_still_shows(kind):
    zeros = np.zeros((1, kind.block_bytes), np.uint8)
    assert not decode(convert(zeros, kind, WeightType.Q6_K), WeightType.Q6_K).any()
    halves = unpack(convert(~zeros, kind, WeightType.Q6_K), WeightType.Q6_K).halves
    assert not np.isfinite(halves.view(np.float16)).any()
