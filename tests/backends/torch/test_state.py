"""Recent pages and snapshots: no way of getting to a position changes a bit of its logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.step import Segment, StateCheckpoint
from outrider.backends.torch.pages import Pages, state_bytes
from outrider.backends.trial_models import Recurrent, Trial, Windows
from outrider.models.inventory import Inventory
from outrider.weights.types import WeightType
from tests.backends.torch.rig import CAPACITY, Hybrid, device_of, runner_of, spoiled
from tests.support.running import ON_GPU, TORCH_DEVICE, relative_error

pytestmark = pytest.mark.torch_backend

TOLERANCES = {WeightType.F32: 2e-5, WeightType.F16: 5e-3, WeightType.BF16: 4e-2}
SMALL = Hybrid(key_heads=1, value_heads=2, key_size=70, value_size=20)
REAL = [Hybrid(16, 16, 128, 128, 256), Hybrid(16, 48, 128, 128, 512, tiled=True)]
SMALL_KDA = Hybrid(key_heads=1, value_heads=1, key_size=20, value_size=20, lower_bound=-5.0)
REAL += [Hybrid(16, 16, 128, 128, lower_bound=-5.0)]
CASES = [("by_row", replace(SMALL, key_heads=2, value_heads=4), WeightType.BF16)]
CASES += [("by_row", SMALL_KDA, WeightType.BF16)]
if ON_GPU:
    CASES += [
        ("triton", each, floats) for each in (SMALL, SMALL_KDA, *REAL) for floats in TOLERANCES
    ]
else:
    CASES += [("triton", SMALL, WeightType.F16)]


@pytest.mark.parametrize(("kind", "architecture", "floats"), CASES)
def test_chunks_rejections_forks_and_neighbours_change_no_bit(request, kind, architecture, floats):
    device = device_of(pads=True)
    if kind == "triton":
        kernels = request.getfixturevalue("kernels")
        device = device_of(kernels, TORCH_DEVICE, pads=ON_GPU, has_graphs=ON_GPU)
    trial, capacity = Trial.of(architecture, WeightType.F32), replace(CAPACITY, pages=0)
    runner = spoiled(runner_of(trial, device, floats, capacity))
    tokens, unused = trial.batch[0].tokens, 8
    first, second, late = StateCheckpoint(16, 2), StateCheckpoint(32, 0), StateCheckpoint(32, 1)

    def part(start, stop, pages, **state):
        return Segment(tokens[start:stop], start, (), stop - start, pages, **state)

    whole = runner.all_logits([part(0, 37, [4, 0, 2], saves=[first, second])]).copy()
    assert relative_error(whole, trial.expected) < TOLERANCES[floats]

    def check(*batch):
        rows = [row for each in batch for row in range(each.start, each.start + each.outputs)]
        np.testing.assert_array_equal(runner.all_logits(batch), whole[rows])

    runner.copy_window_page(0, 5)
    fork = [4, 5, 6]
    runner.all_logits([replace(part(30, 34, fork, resumes=first), tokens=[1, 2, 3, 4])])  # rejected
    check(part(0, 2, [7]), part(30, 33, fork, resumes=first))
    check(part(33, 34, [4, 0, 2], resumes=first, saves=[late]), part(2, 3, [7]))
    check(part(32, 35, [unused, 5, 6], resumes=second), part(35, 37, [unused, 0, 2], resumes=late))
    if ON_GPU or kind == "by_row":
        for start in range(37):
            check(part(start, start + 1, [1, 3, 7], resumes=first if start >= 16 else None))


@pytest.mark.parametrize(
    "change",
    [
        {"window_pages": [0, CAPACITY.window_pages]},
        {"window_pages": [0]},
        {"resumes": StateCheckpoint(16, CAPACITY.state_checkpoints)},
        {"resumes": StateCheckpoint(16, -1)},
        {"resumes": StateCheckpoint(32, 0)},
        {"saves": [StateCheckpoint(16, CAPACITY.state_checkpoints)]},
        {"saves": [StateCheckpoint(17, 0)]},
        {"saves": [StateCheckpoint(32, 0)]},
        {"saves": [StateCheckpoint(16, 1)], "resumes": StateCheckpoint(16, 0)},
        {"resumes": StateCheckpoint(8, 0)},
        {"saves": [StateCheckpoint(16, 0), StateCheckpoint(16, 0)]},
        {"anchor": 33},
        {"anchor": -1},
    ],
)
def test_no_state_that_is_out_of_range_reaches_the_device(change):
    runner = runner_of(Trial.of(SMALL, WeightType.F32), device_of())
    with pytest.raises(ValueError, match=r"that the model lacks|snapshot|resumes|saves"):
        runner.all_logits([Segment([1], 20, [0, 1], 1, **change)])


@pytest.mark.parametrize("architecture", [Windows(), Recurrent()])
def test_the_planned_bytes_are_those_that_are_taken(architecture):
    state = Inventory(architecture).state
    sizes = state_bytes(state, torch.bfloat16)
    pages = Pages(state, CAPACITY, torch.bfloat16, torch.device("meta"))
    taken = [
        sum(each.nbytes for each in tensors.values())
        for tensors in (pages.kept.of, pages.windowed.of, pages.state_checkpoints)
    ]
    counts = CAPACITY.pages + 1, CAPACITY.window_pages + 1, CAPACITY.state_checkpoints
    assert taken == [size * count for size, count in zip(sizes, counts, strict=True)]
    assert sizes.page == (2 * PAGE_TOKENS * 2 * 48 if isinstance(architecture, Windows) else 0)
