"""The draw, and the guards in front of the kernels."""

import numpy as np
import pytest

from outrider.backends import reference
from outrider.backends.cpu.draw import draw
from outrider.backends.cpu.library import load_library
from outrider.backends.noise import noise_key
from outrider.backends.step import Segment
from outrider.jit.instruction_sets import choose
from tests.support.running import INSTRUCTION_SETS, loaded


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("size", [1, 3, 16, 301, 5000])
def test_the_draw_matches_the_reference(isa, size):
    library, random = load_library(choose(isa)), np.random.default_rng(size)
    for position in range(200):
        logits = random.normal(0, 2, size).astype(np.float32)
        floor = float(random.choice(logits)) if position % 2 else -np.inf
        arguments = logits, 0.8, floor, noise_key(7, 0, position)
        assert draw(library, *arguments) == reference.draw(*arguments)


@pytest.mark.parametrize(
    "segment",
    [
        Segment([320], 0, [0], 1),
        Segment([-1], 0, [0], 1),
        Segment([], 0, [0], 0),
        Segment([1], 512, range(33), 1),
        Segment([1], 16, [0], 1),
        Segment([1], 0, [10**9], 1),
        Segment([1], 0, [0], 2),
        Segment([1] * 257, 0, range(32), 1),
    ],
)
def test_a_bad_batch_never_reaches_a_kernel(target, segment):
    with loaded(target) as model, pytest.raises(ValueError, match=r"segment|batch"):
        model.runner.all_logits([segment])
