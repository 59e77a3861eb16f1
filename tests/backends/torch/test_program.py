"""Padding, static buffers, graphs and the start, all without a GPU."""

import subprocess
import sys
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider import LLM, ConfigError, EngineError
from outrider.backends import trial_models
from outrider.backends.torch import backend, by_row, program, self_check
from outrider.backends.trial_models import EveryOp, OpsOfHeads, Trial
from outrider.core.batch import Segment
from tests.backends.torch.rig import device_of, program_of, ragged_batches, reference_of
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    cpu_logits,
    random_tokens,
    reference_program,
    relative_error,
    run_in_chunks,
)

pytestmark = pytest.mark.torch_backend

ON_CPU = {"backend": "torch", "device": "cpu"}


@cache
def trial_of(architecture):
    return Trial.of(architecture(), Type.F32)


class ReplayingGraphs:
    def capture(self, work):
        return work


class StaleGraphs:
    def capture(self, work):
        return lambda: None


@pytest.fixture
def short_trials(monkeypatch):
    for architecture in (EveryOp, OpsOfHeads):
        monkeypatch.setattr(architecture, "max_positions", 12)


@pytest.mark.parametrize("architecture", [EveryOp, OpsOfHeads])
def test_padding_and_static_buffers_change_nothing(architecture, monkeypatch):
    monkeypatch.setattr(program, "Graphs", ReplayingGraphs)
    trial = trial_of(architecture)
    exact, reference = program_of(trial, device_of()), reference_of(trial)
    padded = program_of(trial, device_of(pads=True, has_graphs=True))
    for batch in ragged_batches((20, 15), (1, 1), (3, 14), (17, 1), (1, 1)):
        logits, expected = exact.run(batch), reference.run(batch)
        np.testing.assert_array_equal(padded.run(batch), logits)
        assert padded.experts_touched() == exact.experts_touched() == reference.experts_touched()
        assert relative_error(logits, expected) < 1e-5


def test_a_run_waits_for_the_device_once():
    loaded = program_of(trial_of(EveryOp), device_of())
    with mock.patch.object(type(device_of()), "wait") as wait:
        loaded.run(next(ragged_batches((5, 3))))
    assert wait.call_count == 1


@pytest.mark.parametrize(
    "segment",
    [
        Segment([EveryOp.vocab_size], 0, [0], 1),
        Segment([1], 0, [8], 1),
        Segment([1], 16, [0], 1),
        Segment([1] * 41, 0, [0, 1, 2], 1),
    ],
)
def test_no_index_that_is_out_of_range_reaches_the_device(segment):
    with pytest.raises(EngineError, match="that the model lacks"):
        program_of(trial_of(EveryOp), device_of()).run([segment])


@pytest.mark.parametrize(("graphs", "kept"), [(ReplayingGraphs, True), (StaleGraphs, False)])
@pytest.mark.usefixtures("short_trials")
def test_graphs_that_disagree_are_given_up_with_a_warning(monkeypatch, caplog, graphs, kept):
    monkeypatch.setattr(program, "Graphs", graphs)
    assert self_check.checked(device_of(pads=True, has_graphs=True), Type.BF16).has_graphs == kept
    assert ("without CUDA graphs" in caplog.text) != kept


@pytest.mark.usefixtures("short_trials")
def test_a_wrong_kernel_fails_the_self_check(monkeypatch):
    monkeypatch.setattr(by_row, "activate", lambda x, function, times: x)
    with pytest.raises(ConfigError, match=f"{trial_models.EveryOp.__name__} is off by"):
        self_check.checked(device_of(), Type.F32)


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"dtype": "float16"}, 1e-5, 0.005),
        ({"dtype": "bfloat16"}, 1e-3, 0.05),
        ({"quantization": "q8_0"}, 1e-3, 0.05),
        ({"quantization": "q4_0"}, 0.05, 0.5),
    ],
)
def test_each_type_is_as_near_as_its_rounding_allows(target, settings, least, most):
    expected = run_in_chunks(reference_program(target), tokens := random_tokens(30))
    assert least < relative_error(cpu_logits(target, tokens, **ON_CPU, **settings), expected) < most


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0])
def test_quantized_files_are_not_rounded_again(target, tmp_path, kind):
    file, tokens = write_gguf(tmp_path / "m.gguf", target, lambda name: kind), random_tokens(30)
    expected = run_in_chunks(reference_program(file), tokens)
    assert relative_error(cpu_logits(file, tokens, **ON_CPU), expected) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("device", "cause"), [(None, "use --backend cpu"), ("tpu", "like cuda:1")])
def test_a_missing_device_is_named(target, device, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(target, backend="torch", device=device)


def test_too_little_memory_is_named_with_the_sizes(target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend.TorchPlatform, "device_memory", lambda _: 10**6)
        with pytest.raises(ConfigError, match=r"the weights need .* but 1 MB is available"):
            LLM(target, **ON_CPU)
    monkeypatch.setattr(program, "Pages", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(ConfigError, match=r"ran out of memory for \d+ MB of weights"):
        LLM(target, **ON_CPU)


def test_nothing_else_needs_torch_and_this_says_how_to_get_it(target):
    code = "import sys; sys.modules['torch'] = None; from outrider.cli.main import main; main()"
    for backend_name, status in (("cpu", 0), ("torch", 1)):
        command = [sys.executable, "-c", code, "inspect", target, "--backend", backend_name]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status
    assert "pip install 'outrider[gpu]'" in result.stderr
