"""Tuning takes only tiles that give the usual tile's bits, and only once for a card."""

from unittest import mock

import pytest
import torch

from outrider import ConfigError
from outrider.models.specs import Matrix, Vector
from outrider.weights.types import WeightType
from tests.backends.torch.rig import device_of, weight_of
from tests.support.running import ON_GPU, TORCH_DEVICE

pytestmark = pytest.mark.torch_backend


@pytest.fixture
def tuning(kernels, monkeypatch, tmp_path):
    from outrider.backends.torch.triton_kernels import tiles, tuning

    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    monkeypatch.setattr(tiles, "_SMALLEST_TIMED", 0)
    if not ON_GPU:  # The interpreter is slow, and not thread-safe.
        for name in ("_REPLAYS", "_ROUNDS"):
            monkeypatch.setattr(tuning, name, 1)
        monkeypatch.setattr(tuning, "usable_cores", lambda: 1)
    return tuning


def tuned(tuning, kernels, card="a card", experts=0):
    matrix = Matrix("m", 32, 640, Vector("b", 32 * (experts or 1)), experts=experts)
    weight = weight_of(matrix, WeightType.Q4_0, WeightType.F16, TORCH_DEVICE)
    tuning.tune(device_of(kernels, TORCH_DEVICE, has_graphs=ON_GPU), card, [weight], most_rows=8)
    return {height: tuning.TritonTile(*tile) for height, tile in weight.tiles.items()}


def test_a_tile_with_other_bits_is_never_chosen_however_quick(tuning, kernels, monkeypatch):
    matmul, timed = tuning.matmul, []

    def rounding_otherwise(x, weight, tile, **named):
        return matmul(x, weight, tile, **named) * (1 + 1e-7 * (tile.columns != 64))

    monkeypatch.setattr(tuning, "matmul", rounding_otherwise)
    monkeypatch.setattr(tuning, "_quickest", lambda *a: (timed.extend(a[-1]), a[-1][-1])[1])
    assert tuned(tuning, kernels) == {8: timed[-1]}
    assert {(tile.columns, tile.spread) for tile in timed} == {(64, False), (64, True)}


def test_a_card_is_tuned_once(tuning, kernels, monkeypatch):
    first = tuned(tuning, kernels)
    monkeypatch.setattr(tuning, "matmul", mock.Mock(side_effect=TimeoutError))
    assert tuned(tuning, kernels) == first
    with pytest.raises(TimeoutError):
        tuned(tuning, kernels, "another card")


def test_a_wrong_product_stops_the_start(tuning, kernels, monkeypatch):
    assert tuned(tuning, kernels, experts=2)
    monkeypatch.setattr(tuning, "matmul", lambda x, *_, **__: torch.zeros(8, 32, device=x.device))
    with pytest.raises(ConfigError, match="a Q4_0 matmul with m is wrong"):
        tuned(tuning, kernels)
