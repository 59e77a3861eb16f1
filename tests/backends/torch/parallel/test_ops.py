"""Every op gives the same bits on any number of ranks, whether or not its widths divide."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider.backends.extra_trial_models import EXTRA_TRIALS
from outrider.backends.torch import model_runner
from outrider.backends.torch.parallel.shard import Shard
from outrider.backends.trial_models import (
    EveryOp,
    Gates,
    OneLayer,
    OpsOfHeads,
    Recurrent,
    Trial,
    Windows,
)
from outrider.weights.types import WeightType
from tests.backends.torch.rig import Hybrid, device_of, ragged_batches, runner_of
from tests.support.running import ON_GPU, TORCH_DEVICE

pytestmark = pytest.mark.torch_backend

BATCHES = list(ragged_batches((3, 2), (1, 1)))


def logits_of(trial, device, floats):
    runner = runner_of(trial, device, floats)
    return np.vstack([runner.all_logits(batch) for batch in BATCHES])


def logits_on_ranks(trial, ranks, device, floats):
    """Run all ranks on one device. They take turns, as Triton's interpreter is not thread-safe."""
    barrier, turn, posted = threading.Barrier(ranks, timeout=200), threading.Lock(), [None] * ranks

    def run(rank):
        def all_gather(x):
            posted[rank] = x
            turn.release()
            barrier.wait()
            stacked = torch.stack(posted)
            barrier.wait()
            turn.acquire()
            return stacked

        shard = replace(Shard.of(trial.architecture, "target", rank, ranks), all_gather=all_gather)
        own = replace(trial, architecture=shard, tensors=shard.tensors(trial.tensors, "target"))
        with turn:
            return logits_of(own, device, floats)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


@pytest.mark.parametrize("floats", [WeightType.F32, WeightType.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    "architecture",
    [
        *(each() for each in (EveryOp, OpsOfHeads, Windows, Gates, Recurrent, OneLayer)),
        *(each() for each in EXTRA_TRIALS),
        Hybrid(key_heads=4, value_heads=8, key_size=10, value_size=21),
        Hybrid(key_heads=5, value_heads=15, key_size=32, value_size=32, tiled=True),
    ],
    ids=lambda each: type(each).__name__,
)
def test_every_rank_gets_the_bits_of_one_device(architecture, floats):
    trial = Trial.of(architecture, WeightType.F32)
    expected = logits_of(trial, device_of(), floats)
    for ranks in (2, 3, 4):
        for logits in logits_on_ranks(trial, ranks, device_of(), floats):
            np.testing.assert_array_equal(logits, expected)


def test_gathers_replay_on_padded_rows(monkeypatch):
    monkeypatch.setattr(model_runner.Graphs, "__init__", lambda *_: None)
    monkeypatch.setattr(model_runner.Graphs, "capture", lambda _, work: work)
    trial, device = Trial.of(EveryOp(), WeightType.Q4_0), device_of(pads=True, has_graphs=True)
    expected = logits_of(trial, device_of(), WeightType.F32)
    for logits in logits_on_ranks(trial, 2, device, WeightType.F32):
        np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize(
    "architecture",
    [EveryOp(), Hybrid(2, 4, 16, 16), *[each() for each in EXTRA_TRIALS] * ON_GPU],
    ids=lambda each: type(each).__name__,
)
def test_tritons_kernels_give_a_shard_the_same_bits(kernels, architecture):
    trial = Trial.of(architecture, WeightType.F32)
    device, floats = device_of(kernels, TORCH_DEVICE, pads=ON_GPU), WeightType.F16
    expected = logits_of(trial, device, floats)
    for logits in logits_on_ranks(trial, 2, device, floats):
        np.testing.assert_array_equal(logits, expected)
