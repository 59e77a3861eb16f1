"""Learned chances against a known truth, and the kinds of text that they go by."""

import itertools
import math
import random

import pytest

from outrider.sequence.text_mode import ModeTracker
from outrider.speculation.estimates.survival import Calibrator, Offset


def test_the_estimator_learns_its_signal_and_a_rate_for_each_kind_of_text():
    def truth(signal, mode):
        return 1 / (1 + math.exp(-signal - {"prose": -1, "code": 1, "tool_call": 2}[mode]))

    choices, calibrator, modes = (
        random.Random(0),
        Calibrator((0, 0)),
        ["prose", "code", "tool_call"],
    )
    for _ in range(6000):
        signal, mode = choices.uniform(-3, 3), choices.choice(modes)
        calibrator.learn(
            (1, signal), mode, Offset(variance=0), choices.random() < truth(signal, mode)
        )
    for signal, mode in itertools.product((-2, 0, 2), modes):
        chance = calibrator.chance((1, signal), mode, Offset())
        assert chance == pytest.approx(truth(signal, mode), abs=0.12)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_kind_of_text_is_followed_however_it_is_split(size):
    parts = {
        b"So: ```": "code",
        b"py\nx = `a`\n```": "prose",
        b" <tool_call>": "tool_call",
        b'{"text": "```': "tool_call",
        b'"}</tool_call>': "prose",
    }
    tracker = ModeTracker()
    for text, mode in parts.items():
        for start in range(0, len(text), size):
            tracker.read(text[start : start + size])
        assert tracker.mode == mode
