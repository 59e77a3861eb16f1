"""Windows, shared KV and recurrent layers: right, and the same bits however they are run."""

import contextlib
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.cpu.state_memory import state_bytes
from outrider.backends.step import Segment, StateCheckpoint
from outrider.backends.trial_models import Gates, Recurrent, Trial, Windows
from outrider.models.inventory import Inventory
from outrider.models.specs import AttentionSpec, DeltaRule, Matrix, Rope, SharedKvAttention, Vector
from outrider.weights.types import WeightType


@dataclass(frozen=True)
class Sliding:
    """Only window pages, for long enough that the window leaves whole chunks behind."""

    head: int
    window: int
    max_positions: int
    vocab_size = 32

    def forward(self, ops):
        x = ops.scale(ops.embed(Matrix("a", 32, 4 * self.head)), 16.0)
        queries, keys, values = (ops.embed(Matrix(name, 32, 2 * self.head)) for name in "qkv")
        common = {"scale": 4 / self.head**0.5, "rope": Rope((0.3,) * 4)}
        shape = {"heads": 2, "kv_heads": 2, "head_size": self.head, "window": self.window}
        layer = AttentionSpec(layer=0, windowed=True, sinks=Vector("sinks", 2), **shape, **common)
        own = ops.attend(ops.scale(queries, 16.0), keys, values, layer)
        shared = ops.attend_shared(x, SharedKvAttention(kv_source=layer, heads=4, **common))
        return ops.output_rows(ops.concat(own, shared))


@dataclass(frozen=True)
class Delta:
    key_size: int
    value_size: int
    length: int
    value_heads: int = 2
    vocab_size, max_positions = 32, 7 * PAGE_TOKENS + 5

    def forward(self, ops):
        heads = self.value_heads
        channels = 2 * self.key_size + heads * self.value_size
        rule = DeltaRule(
            layer=0,
            key_heads=1,
            value_heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
            length=self.length,
            convolution=Vector("taps", channels * self.length),
            decay=Vector("decay", heads),
            forgetting_bias=Vector("bias", heads),
        )
        x = ops.scale(ops.embed(Matrix("a", 32, channels)), 16.0)
        # The gates reach far into both tails of their functions.
        forgetting, writing = (ops.scale(ops.embed(Matrix(n, 32, heads)), 100.0) for n in "fw")
        return ops.output_rows(ops.gated_delta_rule(x, forgetting, writing, rule))


SLIDING = [Sliding(20, 1, 40), Sliding(20, 7, 330), Sliding(20, 70, 330)]
LARGE_HEADS = [Sliding(256, 9, 70), Sliding(512, 20, 40)]
RECURRENT = [Recurrent(), Delta(128, 128, 4), Delta(3, 5, 1, value_heads=19), Delta(40, 70, 20)]
EVERY_MODEL = [Windows(), Gates(), *SLIDING, *LARGE_HEADS, *RECURRENT]


def each_of(models):
    names = [f"{type(model).__name__}{list(vars(model).values())}" for model in models]
    return pytest.mark.parametrize("model", models, ids=names)


@cache
def trial_of(model):
    return Trial.of(model, WeightType.F32)


@pytest.fixture(scope="module")
def threaded(library):
    with contextlib.closing(CpuBackend(library, threads=2)) as backend:
        yield backend


def spoil(runner):
    memory = runner.memory
    memory.kept.data[:] = memory.windowed.data[:] = 0xFF
    memory.state_checkpoints[:] = np.nan


def piece(whole, start, stop, resumes=None):
    """Cut a piece from the trial's one segment, with the checkpoints that it passes."""
    passed = resumes.position if resumes else 0
    saves = [save for save in whole.saves if passed < save.position <= stop]
    tokens = whole.tokens[start:stop]
    return replace(
        whole, tokens=tokens, start=start, outputs=len(tokens), resumes=resumes, saves=saves
    )


def without_pages_before(segment, position):
    """Replace the window pages before `position` with page 0, which a trial never writes."""
    gone = max(position, 0) // PAGE_TOKENS
    return replace(segment, window_pages=[0] * gone + list(segment.window_table[gone:]))


@each_of(EVERY_MODEL)
@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 2e-5), (None, 3e-3)])
def test_it_matches_the_reference(alone, model, quantization, tolerance):
    trial = trial_of(model)
    spoil(runner := trial_runner(alone, trial, quantization))
    assert trial.error_of(runner.all_logits(trial.batch)) < tolerance


@each_of([*SLIDING, *LARGE_HEADS])
def test_what_a_window_has_left_may_hold_nan(alone, threaded, model):
    [whole], runner = (trial := trial_of(model)).batch, trial_runner(threaded, trial, None)
    expected = trial_runner(alone, trial, None).all_logits(trial.batch)
    for chunk in (1, 5, 37):
        spoil(runner)
        for start in range(0, model.max_positions, chunk):
            segment = piece(whole, start, start + chunk)
            actual = runner.all_logits([without_pages_before(segment, start + 1 - model.window)])
            np.testing.assert_array_equal(actual, expected[start : start + chunk])


def test_a_window_looks_at_no_page_far_behind_it(alone):
    [whole], runner = (trial := trial_of(SLIDING[1])).batch, trial_runner(alone, trial, None)
    expected = runner.all_logits(trial.batch)[-1].copy()
    last = replace(piece(whole, 329, 330), window_pages=[None] * 20 + [whole.window_table[20]])
    np.testing.assert_array_equal(runner.all_logits([last])[0], expected)


def test_anchored_rows_are_the_same_wherever_their_segment_begins(alone):
    [whole], runner = (trial := trial_of(Windows())).batch, trial_runner(alone, trial, None)
    spoil(runner)
    expected = runner.all_logits(trial.batch).copy()
    for start in range(whole.anchor - 2, len(whole.tokens)):
        segment = without_pages_before(
            piece(whole, start, start + 1), min(start, whole.anchor) - 11
        )
        np.testing.assert_array_equal(runner.all_logits([segment])[0], expected[start])


@each_of(RECURRENT)
@pytest.mark.parametrize("quantization", ["none", None])
def test_a_replay_from_any_checkpoint_equals_one_pass(alone, threaded, model, quantization):
    [whole] = (trial := trial_of(model)).batch
    expected = (one_pass := trial_runner(alone, trial, quantization)).all_logits(trial.batch)
    runner, reach = trial_runner(threaded, trial, quantization), getattr(model, "length", 4) - 1
    spoil(runner)
    runner.all_logits(trial.batch)
    for resumes in [None, *whole.saves]:
        first = resumes.position if resumes else 0
        for start in range(first, model.max_positions, 13):
            segment = piece(whole, start, start + 5, resumes)
            runner.memory.state_checkpoints[[save.slot for save in segment.saves]] = np.nan
            actual = runner.all_logits([without_pages_before(segment, first - reach)])
            np.testing.assert_array_equal(actual, expected[start : start + 5])
            np.testing.assert_array_equal(
                runner.memory.state_checkpoints, one_pass.memory.state_checkpoints
            )


@each_of(RECURRENT[:2])
def test_rejected_rows_and_neighbours_leave_no_trace(alone, threaded, model):
    [whole] = (trial := trial_of(model)).batch
    expected, pages = trial_runner(alone, trial, None).all_logits(trial.batch), trial.capacity.pages
    roomy = replace(trial.capacity, rows=64, window_pages=pages + 3, state_checkpoints=pages + 1)
    spoil(runner := trial_runner(threaded, replace(trial, capacity=roomy), None))
    neighbour = Segment(
        [3] * 17, 0, [], 1, [pages + 1, pages + 2], saves=[StateCheckpoint(16, pages)]
    )
    random, start = np.random.default_rng(0), 0
    while start < model.max_positions - 4:
        resumes = whole.saves[start // PAGE_TOKENS - 1] if start >= PAGE_TOKENS else None
        segment, kept = piece(whole, start, start + 4, resumes), random.integers(5)
        drafted = replace(segment, tokens=[*segment.tokens[:kept], *[31] * (4 - kept)])
        actual = runner.all_logits([neighbour, drafted])
        np.testing.assert_array_equal(actual[1 : 1 + kept], expected[start : start + kept])
        start += kept


def test_a_copy_of_a_window_page_serves_as_well(alone):
    [whole], runner = (trial := trial_of(RECURRENT[0])).batch, trial_runner(alone, trial, None)
    spoil(runner)
    expected = runner.all_logits(trial.batch)[-1].copy()
    runner.copy_window_page(whole.window_table[2], 0)
    moved = replace(piece(whole, 38, 39, whole.saves[1]), window_pages=[*whole.window_table[:2], 0])
    np.testing.assert_array_equal(runner.all_logits([moved])[0], expected)


def test_the_plan_states_the_memory_that_is_taken(alone):
    memory = trial_runner(alone, trial := trial_of(RECURRENT[1]), None).memory
    sizes = state_bytes(memory.format, Inventory(trial.architecture).state)
    assert sizes.checkpoint == memory.state_checkpoints[0].nbytes == 2 * 128 * 128 * 4
    assert sizes.window_page * trial.capacity.window_pages == memory.windowed.data.nbytes
    assert state_bytes(memory.format, [])[1:] == (0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_pages": [1, 2]}, "lacks a window page"),
        ({"window_pages": [1, 2, 4]}, "outside the pool"),
        ({"window_pages": [-1, 2, 3]}, "outside the pool"),
        ({"resumes": StateCheckpoint(16, 2)}, "outside the pool"),
        ({"resumes": StateCheckpoint(8, 0)}, "inside a page"),
        ({"resumes": StateCheckpoint(32, 0)}, "not before it"),
        ({"resumes": StateCheckpoint(-16, 0)}, "not before it"),
        ({"saves": [StateCheckpoint(32, -1)]}, "outside the pool"),
        ({"saves": [StateCheckpoint(48, 1)]}, "does not pass"),
        ({"saves": [StateCheckpoint(16, 1)]}, "does not pass"),
        ({"saves": [StateCheckpoint(32, 0)]}, "resumes from"),
        ({"saves": [StateCheckpoint(32, 1)] * 2}, "twice"),
    ],
)
def test_bad_state_never_reaches_a_kernel(alone, changes, message):
    [whole], runner = (trial := trial_of(RECURRENT[0])).batch, trial_runner(alone, trial, None)
    with pytest.raises(ValueError, match=message):
        runner.all_logits([replace(piece(whole, 30, 35, whole.saves[0]), **changes)])


@pytest.mark.parametrize("anchor", [0, 86])
def test_a_bad_anchor_never_reaches_a_kernel(alone, anchor):
    [whole], runner = (trial := trial_of(Windows())).batch, trial_runner(alone, trial, None)
    with pytest.raises(ValueError, match="anchor"):
        runner.all_logits([replace(whole, anchor=anchor)])
