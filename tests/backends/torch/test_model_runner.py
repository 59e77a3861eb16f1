"""Padding, static buffers, graphs and the start, all without a GPU."""

import subprocess
import sys
from fractions import Fraction
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from outrider import LLM, ConfigError, SamplingParams
from outrider.backends import trial_models
from outrider.backends.step import Segment, StepInput
from outrider.backends.torch import backend, by_row, model_runner, planes, self_check, weights
from outrider.backends.trial_models import EveryOp, Gates, OpsOfHeads, Recurrent, Trial, Windows
from outrider.models.specs import Matrix
from outrider.weights.types import WeightType
from tests.backends.torch.rig import device_of, ragged_batches, reference_of, runner_of
from tests.support.checkpoints import write_folder
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    TORCH_DEVICE,
    cpu_logits,
    loaded,
    random_tokens,
    reference_runner,
    relative_error,
    run_in_chunks,
)

pytestmark = pytest.mark.torch_backend

ON_TORCH = {"backend": "torch", "device": TORCH_DEVICE}


@cache
def trial_of(architecture):
    return Trial.of(architecture(), WeightType.F32)


class ReplayingGraphs:
    def capture(self, work):
        return work


class StaleGraphs:
    def capture(self, work):
        return lambda: None


@pytest.fixture
def short_trials(monkeypatch):
    self_check.checked.cache_clear()
    for architecture in (EveryOp, OpsOfHeads, Windows):
        monkeypatch.setattr(architecture, "max_positions", 12)


@pytest.mark.parametrize("architecture", [EveryOp, OpsOfHeads, Windows, Gates, Recurrent])
def test_padding_and_static_buffers_change_nothing(architecture, monkeypatch):
    monkeypatch.setattr(model_runner, "Graphs", ReplayingGraphs)
    trial = trial_of(architecture)
    exact, oracle = runner_of(trial, device_of()), reference_of(trial)
    padded = runner_of(trial, device_of(pads=True, has_graphs=True))
    for batch in ragged_batches((20, 15), (1, 1), (3, 14), (17, 1), (1, 1)):
        logits, expected = exact.all_logits(batch), oracle.all_logits(batch)
        np.testing.assert_array_equal(padded.all_logits(batch), logits)
        touched = {
            each.execute_model(StepInput(batch)).experts_touched for each in (padded, exact, oracle)
        }
        assert len(touched) == 1
        assert relative_error(logits, expected) < 1e-5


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
    with pytest.raises(ValueError, match="that the model lacks"):
        runner_of(trial_of(EveryOp), device_of()).all_logits([segment])


@pytest.mark.parametrize(("graphs", "kept"), [(ReplayingGraphs, True), (StaleGraphs, False)])
@pytest.mark.usefixtures("short_trials")
def test_graphs_that_disagree_are_given_up_with_a_warning(monkeypatch, caplog, graphs, kept):
    monkeypatch.setattr(model_runner, "Graphs", graphs)
    assert (
        self_check.checked(device_of(pads=True, has_graphs=True), WeightType.BF16).has_graphs
        == kept
    )
    assert ("without CUDA graphs" in caplog.text) != kept


@pytest.mark.usefixtures("short_trials")
def test_a_wrong_kernel_fails_the_self_check(monkeypatch):
    monkeypatch.setattr(by_row, "activate", lambda x, *_: x)
    with pytest.raises(ConfigError, match=f"{trial_models.EveryOp.__name__} is off by"):
        self_check.checked(device_of(), WeightType.F32)


@pytest.mark.usefixtures("short_trials")
def test_a_matmul_that_depends_on_the_rows_fails_the_self_check(monkeypatch):
    linear = by_row.linear
    monkeypatch.setattr(by_row, "linear", lambda x, *a, **k: linear(x, *a, **k) + 1e-7 * len(x))
    with pytest.raises(ConfigError, match="depends on the number of rows"):
        self_check.checked(device_of(), WeightType.F32)


@pytest.mark.usefixtures("short_trials")
def test_a_replay_that_differs_fails_the_self_check(monkeypatch):
    rule = by_row.gated_delta_rule
    monkeypatch.setattr(
        by_row,
        "gated_delta_rule",
        lambda *a: rule(*a) + 1e-8 * a[2].resumed_positions[0],
    )
    with pytest.raises(ConfigError, match="Recurrent depends on where it resumes"):
        self_check.checked(device_of(), WeightType.F32)


@pytest.mark.parametrize("kind", [WeightType.Q4_K, WeightType.FP8_G128])
def test_a_models_own_quantized_types_are_checked(monkeypatch, kind):
    check = partial(self_check.require_own_kernels_right, device_of(), WeightType.F32, EveryOp())
    check([kind])
    monkeypatch.setattr(weights, "dequantize", lambda *a: 2 * planes.dequantize(*a))
    check([WeightType.F32])
    with pytest.raises(ConfigError, match="OneMatmul is off by"):
        check([WeightType.F32, kind])


def test_a_wrong_draw_fails_the_self_check(monkeypatch):
    gumbel = by_row.gumbel
    monkeypatch.setattr(by_row, "gumbel", lambda keys, count: gumbel(keys + 1, count))
    with pytest.raises(ConfigError, match="a sample differs"):
        self_check.require_samples_as_on_the_host(device_of())


def test_any_kind_of_number_samples_as_a_plain_one(target):
    odd = {"logprobs": True, "top_k": np.uint32(5), "temperature": Fraction(1, 2)}
    plain = {"logprobs": 1, "top_k": 5, "temperature": 0.5}
    with LLM(target, **ON_TORCH) as llm:
        first, second = (
            llm.generate([5, 6], SamplingParams(max_tokens=4, seed=1, **numbers))
            for numbers in (odd, plain)
        )
    assert (first.token_ids, first.logprobs) == (second.token_ids, second.logprobs)


def test_capped_logits_are_not_rounded():
    def forward(ops):
        return ops.activate(ops.output_rows(ops.embed(Matrix("a", 64, 64))), "tanh")

    trial = Trial.of(
        SimpleNamespace(forward=forward, vocab_size=64, max_positions=8), WeightType.BF16
    )
    assert trial.error_of(self_check.run_trial(device_of(), trial, WeightType.BF16)) < 1e-6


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
    expected = run_in_chunks(reference_runner(target), tokens := random_tokens(30))
    assert (
        least < relative_error(cpu_logits(target, tokens, **ON_TORCH, **settings), expected) < most
    )


def test_an_8_bit_kv_cache_is_near_and_takes_about_half_the_memory(tmp_path):
    folder, tokens = write_folder(tmp_path, head_dim=128), random_tokens(30)
    logits, sizes, fingerprints = [], [], set()
    for kind in (None, "int8"):
        with loaded(folder, **ON_TORCH, dtype="float16", kv_cache_dtype=kind) as model:
            logits.append(run_in_chunks(model.runner, tokens))
            sizes.append(model.plan.state_bytes.page)
            fingerprints.add(model.fingerprint)
            held = sum(each.nbytes for each in model.runner._pages.of.values())
            assert held == (model.worker.capacity.pages + 1) * sizes[-1]
    assert 1e-4 < relative_error(*logits) < 0.03
    assert (sizes[1] / sizes[0], len(fingerprints)) == (9 / 16, 2)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_quantized_files_run_as_stored(tmp_path, kind):
    folder = write_folder(tmp_path / "m", hidden_size=256, intermediate_size=256)
    file = write_gguf(tmp_path / "m.gguf", folder, lambda name: WeightType[kind])
    with loaded(file, **ON_TORCH, dtype="float32") as model:
        assert model.plan.weights.types == [WeightType[kind]]
        logits = run_in_chunks(model.runner, tokens := random_tokens(30))
    expected = run_in_chunks(reference_runner(file), tokens)
    assert relative_error(logits, expected) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("device", "cause"), [(None, "use --backend cpu"), ("tpu", "like cuda:1")])
def test_a_missing_device_is_named(target, device, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(target, backend="torch", device=device)


def test_too_little_memory_is_named_with_the_sizes(target, monkeypatch):
    LLM(target, **ON_TORCH).close()  # so that a GPU has been through its self-check
    with monkeypatch.context() as patch:
        patch.setattr(backend.TorchPlatform, "device_memory", lambda _: 10**6)
        with pytest.raises(ConfigError, match=r"the weights need .* but 1 MB is available"):
            LLM(target, **ON_TORCH)
    monkeypatch.setattr(model_runner, "Pages", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(ConfigError, match=r"ran out of memory for \d+ MB of weights"):
        LLM(target, **ON_TORCH)


def test_a_kernel_that_cannot_be_compiled_is_named(target, monkeypatch):
    with loaded(target, **ON_TORCH) as model:
        monkeypatch.setattr(model_runner, "Pages", mock.Mock(side_effect=OSError("no ptxas")))
        with pytest.raises(ConfigError, match=r"cannot run on c.*: no ptxas; use --backend cpu"):
            model.backend.load(model.plan, model.worker.capacity)


def test_nothing_else_needs_torch_and_this_says_how_to_get_it(target):
    code = "import sys; sys.modules['torch'] = None; from outrider.cli.main import main; main()"
    for backend_name, status in (("cpu", 0), ("torch", 1)):
        command = [sys.executable, "-c", code, "inspect", target, "--backend", backend_name]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status
    assert "pip install 'outrider[gpu]'" in result.stderr
