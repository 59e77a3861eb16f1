"""Each Triton kernel: on a GPU or in the interpreter, and compiled for four kinds of card."""

import gc
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from outrider import ModelError
from outrider.backends import reference
from outrider.backends.host_sampling import HostLogits
from outrider.backends.model_runner import Capacity
from outrider.backends.row_sampling import NOT_FINITE, NOTHING_ALLOWED, RowSampling
from outrider.backends.step import Segment
from outrider.backends.torch import by_row, self_check
from outrider.backends.torch.codings import CODINGS
from outrider.backends.torch.device import Graphs
from outrider.backends.torch.kernels import AttentionMetadata, HeadNorms, KvCache, RopeTable
from outrider.backends.torch.logits import DeviceLogits
from outrider.backends.torch.pages import Pages, rope_table
from outrider.backends.torch.weights import DTYPES
from outrider.backends.trial_models import (
    EveryOp,
    Gates,
    OpsOfHeads,
    Recurrent,
    Trial,
    Windows,
    random_tensor,
)
from outrider.models.specs import AttentionSpec, Matrix, Rope, Routing, Vector
from outrider.system.arrays import round_up
from outrider.weights.types import WeightType
from tests.backends.torch.rig import device_of, ragged_batches, reference_of, runner_of, weight_of
from tests.support.running import ON_GPU, TORCH_DEVICE, relative_error

pytestmark = pytest.mark.torch_backend

# The interpreter's products know no bfloat16.
FLOATS = [WeightType.F32, WeightType.F16, *([WeightType.BF16] if ON_GPU else [])]
# Types differ only in how a stretch is read, and `test_planes` checks that for each of them.
SOME = "Q4_0", "IQ2_S", "NVFP4", "INT4_G128", "FP8_G32"
QUANTIZED = list(CODINGS) if ON_GPU else [WeightType[name] for name in SOME]


def sent(value):
    if isinstance(value, torch.Tensor):
        return value.to(TORCH_DEVICE)
    return type(value)(*map(sent, value)) if isinstance(value, tuple) else value


def assert_same_result(kernels, name, *arguments, **tolerances):
    result = getattr(kernels, name)(*map(sent, arguments))
    expected = getattr(by_row, name)(*arguments)
    torch.testing.assert_close(result, expected, check_device=False, **tolerances)
    return result


def tolerance(weight):
    """A kernel rounds each block's scale, as well as each weight."""
    return max(1e-5, (weight.fused.type in CODINGS) * torch.finfo(weight.dtype).eps)


def random(*shape):
    return torch.randn(*shape, generator=torch.manual_seed(sum(shape)))


@pytest.mark.parametrize("architecture", [EveryOp, OpsOfHeads, Windows, Gates, Recurrent])
def test_a_ragged_batch_through_every_op_matches_the_reference(kernels, architecture):
    trial = Trial.of(architecture(), WeightType.F32)
    runner, expected = runner_of(trial, device_of(kernels, TORCH_DEVICE)), reference_of(trial)
    for batch in ragged_batches((3, 1), (2, 1)):
        assert relative_error(runner.all_logits(batch), expected.all_logits(batch)) < 1e-5


def test_every_op_is_bit_identical_across_row_counts(kernels):
    runner, tokens = (
        runner_of(Trial.of(EveryOp(), WeightType.F32), device_of(kernels, TORCH_DEVICE)),
        [4, 9, 4, 1],
    )
    together = runner.all_logits([Segment(tokens, 0, [2], 4)]).copy()
    apart = [runner.all_logits([Segment([t], at, [5], 1)]).copy() for at, t in enumerate(tokens)]
    np.testing.assert_array_equal(np.vstack(apart), together)


@pytest.mark.parametrize("floats", FLOATS)
@pytest.mark.parametrize("kind", [None, *QUANTIZED])
@pytest.mark.parametrize("inputs", [96, 1056, *([4096] if ON_GPU else [])])
def test_a_product_is_right_and_the_same_in_any_tile(kernels, kind, floats, inputs):
    """Of these inputs, the first make one part and the others several."""
    inputs = round_up(inputs, (kind or floats).block_size)
    matrix = Matrix("m", 72, inputs, Vector("b", 72))
    weight, on_device = (
        weight_of(matrix, kind or floats, floats, place) for place in ("cpu", TORCH_DEVICE)
    )
    x, residual = random(256 if ON_GPU else 34, inputs), random(256, 72)
    whole = kernels.linear(sent(x), on_device, sent(residual[: len(x)]))
    expected = by_row.linear(x, weight, residual[: len(x)])
    assert relative_error(whole.cpu(), expected) < tolerance(weight)
    for count in (1, 17, *((5, 16, 33, 64, 65, 129) if ON_GPU else ())):
        last = slice(len(x) - count, len(x))
        assert kernels.linear(sent(x[last]), on_device, sent(residual[last])).equal(whole[last])


@pytest.mark.parametrize("kind", [FLOATS[-1], WeightType.Q4_K])
@pytest.mark.parametrize("experts", [0, 2])
def test_a_gated_product_has_the_bits_of_its_two_steps(kernels, kind, experts):
    matrix = Matrix("m", 2 * 37, 512, Vector("b", 2 * 37 * (experts or 1)), experts=experts)
    x, weight = sent(random(5, 512)), weight_of(matrix, kind, FLOATS[-1], TORCH_DEVICE)
    bounds = sent(torch.tensor([0, 2, 5], dtype=torch.int32)) if experts else None
    gates, ups = kernels.linear(x, weight, bounds=bounds).chunk(2, dim=1)
    expected = kernels.activate(gates, "capped_glu", ups, torch.float32)
    assert kernels.gated(x, weight, "capped_glu", torch.float32, bounds).equal(expected)


@pytest.mark.parametrize("floats", FLOATS)
@pytest.mark.parametrize("inputs", [96, 2880 if ON_GPU else 1056])
def test_each_expert_adds_its_own_bias_once(kernels, floats, inputs):
    matrix = Matrix("m", 40, inputs, Vector("b", 3 * 40), experts=3)
    x, bounds = random(7, inputs), torch.tensor([0, 2, 2, 6], dtype=torch.int32)
    weight = weight_of(matrix, WeightType.MXFP4, floats, TORCH_DEVICE)
    results = kernels.linear(sent(x), weight, bounds=sent(bounds)).cpu().numpy()
    biases = random_tensor("b", (3, 40), WeightType.F32).floats()
    for expert, rows in ((0, slice(0, 2)), (2, slice(2, 6))):
        floats_of_expert = random_tensor(f"m/{expert}", (40, inputs), WeightType.MXFP4).floats()
        expected = x[rows].to(weight.dtype).float().numpy() @ floats_of_expert.T + biases[expert]
        assert relative_error(results[rows], expected) < 1e-5
    assert not results[6].any()


def test_every_code_of_mxfp4_is_read_exactly_and_too_large_a_scale_is_refused(kernels):
    def stored(*exponents):
        data = b"".join(bytes([e, *(17 * code ^ 0x30 for code in range(16))]) for e in exponents)
        tensor = random_tensor("m", (len(exponents), 32), WeightType.MXFP4)
        return replace(tensor, read=lambda at, count: data[at : at + count])

    tensor, matrix = stored(0, 1, 2, 126, 127, 252), Matrix("m", 6, 32)
    weight = weight_of(matrix, WeightType.MXFP4, WeightType.F32, TORCH_DEVICE, {"m": tensor})
    for floats in (
        weight.floats(sent(torch.arange(6))),
        kernels.linear(sent(torch.eye(32)), weight).T,
    ):
        np.testing.assert_array_equal(floats.cpu(), tensor.floats())
    with pytest.raises(ModelError, match="too large a number"):
        weight_of(
            matrix, WeightType.MXFP4, WeightType.F32, TORCH_DEVICE, {"m": stored(*[127] * 5, 255)}
        )


@pytest.mark.parametrize("floats", FLOATS)
@pytest.mark.parametrize("size", [24, *([128, 256, 512] if ON_GPU else [])])
def test_attention_over_many_chunks_reads_only_what_a_row_sees(kernels, floats, size):
    """Seven rows of a segment move their window across the ends of two chunks. One is alone."""
    dtype = DTYPES[floats]
    layer = AttentionSpec(layer=0, heads=6, kv_heads=2, head_size=size, scale=0.1, rope=Rope())
    pages = torch.randperm(45, generator=torch.manual_seed(0)).int()
    stored, queries = random(45 * 16, 2, 2, size).to(dtype), random(8, 6 * size).to(dtype)
    for page, unseen in ((pages[3], slice(0, 12)), (pages[40], slice(4, 16))):
        stored[page * 16 :][unseen] = torch.nan
    spans = [*([60 + row, 638 + row, row, 7 - row, 0, 0] for row in range(7)), [5, 6, 0, 1, 0, 1]]
    spans = torch.tensor(spans, dtype=torch.int32).T.contiguous()
    sinks = torch.tensor([-200.0, -1, 0, 5, 9, 200])
    stored = KvCache(stored, None, dtype)
    arguments = queries, stored, AttentionMetadata(*spans, pages), layer, sinks
    tolerances = {"atol": max(4 * torch.finfo(dtype).eps, 2e-5), "rtol": 1e-5}
    together = assert_same_result(kernels, "attend", *arguments, **tolerances)
    spans[2], spans[3] = 0, 1
    for row in (0, 6) if not ON_GPU else range(8):
        alone = (
            queries[row : row + 1],
            stored,
            AttentionMetadata(*spans[:, row : row + 1], pages),
            layer,
        )
        assert kernels.attend(*map(sent, alone), sent(sinks)).equal(together[row : row + 1])


def cache_of(layer, dtype, int8, place=TORCH_DEVICE, pages=1):
    capacity = Capacity(rows=1, positions=1, pages=pages)
    return Pages([layer], capacity, dtype, torch.device(place), int8).kv_cache(layer)


def one_segment(count):
    """Return the slots and the metadata of a sequence's first rows."""
    rows = torch.arange(count, dtype=torch.int32)
    return rows, AttentionMetadata(0 * rows, rows + 1, rows, count - rows, 0 * rows, 0 * rows, rows)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("floats", FLOATS)
def test_norms_rope_and_either_cache_give_the_same_bits_in_a_long_prefill(
    kernels, monkeypatch, floats, int8
):
    """From a number of rows on, one program takes all the splits of its attention."""
    count, size, dtype = *((700, 128) if ON_GPU else (5, 40)), DTYPES[floats]
    rope = Rope((0.5,) * 8)
    layer = AttentionSpec(layer=0, heads=6, kv_heads=3, head_size=size, scale=0.1, rope=rope)
    (rows, sight), sinks = one_segment(count), random(6)
    inputs = random(count, 12 * size).split([6 * size, 3 * size, 3 * size], dim=1)
    inputs += (RopeTable(rope_table(rope, count), rows),)
    norms = HeadNorms(random(size), random(2, size)[1], 0.5)

    cache, on_host = (cache_of(layer, dtype, int8, place, 44) for place in (TORCH_DEVICE, "cpu"))
    queries = kernels.rotate_and_store(*map(sent, inputs), cache, sent(rows), sent(norms))
    results = []
    for many in (count, count + 1):
        monkeypatch.setattr("outrider.backends.torch.triton_kernels.attention._MANY_ROWS", many)
        results.append(kernels.attend(queries, cache, sent(sight), layer, sent(sinks)))
    assert results[0].equal(results[1])
    queries = by_row.rotate_and_store(*inputs, on_host, rows, norms)
    expected = by_row.attend(queries, on_host, sight, layer, sinks).float()
    assert relative_error(results[0].float().cpu(), expected) < max(torch.finfo(dtype).eps, 2e-4)


@pytest.mark.parametrize("int8", [False, True])
def test_a_value_that_overflows_spoils_only_the_rows_that_see_it(kernels, int8):
    layer = AttentionSpec(layer=0, heads=1, kv_heads=1, head_size=16, scale=1.0, rope=Rope())
    x, (rows, sight) = sent(random(3, 16)), map(sent, one_segment(3))
    values, cache = x.clone(), cache_of(layer, torch.float16, int8)
    values[0], values[2, 5] = 0, 1e6
    turning = RopeTable(sent(rope_table(layer.rope, 3)), rows)
    queries = kernels.rotate_and_store(x, x, values, turning, cache, rows, HeadNorms())
    finite = kernels.attend(queries, cache, sight, layer).isfinite().all(dim=1)
    assert finite.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "routing",
    [
        Routing(experts=12, chosen=3, normalized=False),
        Routing(experts=15, chosen=4, scoring="sigmoid", scale=2.5, groups=3, chosen_groups=2),
        Routing(experts=6, chosen=2, scoring="sigmoid", groups=6, chosen_groups=3),
        Routing(experts=12, chosen=3, groups=4, chosen_groups=2, group_ranks=1),
    ],
)
def test_routing_matches_the_reference_even_in_ties(kernels, routing):
    logits = torch.cat([random(6, routing.experts), torch.zeros(1, routing.experts)])
    for bias in (None, random(routing.experts) / 4):
        assert_same_result(kernels, "route", logits, bias, routing)


@pytest.mark.parametrize("function", ["silu", "gelu", "relu", "sigmoid", "tanh", "capped_glu"])
def test_activations_of_wide_rows(kernels, function):
    x, times = (4 * random(2, 2200)).split(1100, dim=1)
    for own, factor in ((x, None), (x, times), (x[:, 3:4], times)):
        assert_same_result(kernels, "activate", own, function, factor, torch.float32)


def test_tanh_keeps_its_digits_near_zero(kernels):
    x = torch.logspace(-20, 3, 2000)[None] * torch.tensor([[1], [-1]])
    assert_same_result(kernels, "activate", x, "tanh", None, torch.float32, atol=0, rtol=2e-6)


def test_a_draw_meets_the_same_noise_as_on_the_cpu(kernels):
    device, logits = device_of(kernels, TORCH_DEVICE), random(1, 5000).numpy()
    keys = [*range(10), 2**31, 2**63 + 5, 2**64 - 1]
    run = [RowSampling(row=0, vocab_size=5000, temperature=0.9, noise_key=key) for key in keys]
    tokens = [sample.token for sample in DeviceLogits(device, device.upload(logits)).sample(run)]
    assert tokens == [reference.draw(logits[0], 0.9, -np.inf, key) for key in keys]
    self_check.require_samples_as_on_the_host(device)


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.7])
def test_a_draw_gives_the_hosts_ties_failures_and_probabilities(kernels, temperature):
    logits = random(7, 4500).numpy()
    logits[1, [4400, 2100, 2101]], logits[2, :2048], logits[3] = 9, -np.inf, -np.inf
    logits[4, 4499] = np.nan
    settings = {"vocab_size": 4500, "temperature": temperature, "noise_key": 5}
    run = [
        RowSampling(
            row=row, from_drafter=drafts, runners_up=2 * drafts, forced_token=forced, **settings
        )
        for row in range(5)
        for drafts, forced in ((False, None), (True, None), (False, 7))
    ]
    device = device_of(kernels, TORCH_DEVICE)
    samples = list(DeviceLogits(device, device.upload(logits)).sample(run))
    expected = list(HostLogits(logits, reference.draw).sample(run))
    assert {NOT_FINITE, NOTHING_ALLOWED, 7} < {sample.token for sample in expected}
    assert [sample.token for sample in samples] == [sample.token for sample in expected]
    probabilities = ([sample.probability for sample in each] for each in (samples, expected))
    np.testing.assert_allclose(*probabilities, rtol=1e-4)
    for ours, theirs in zip(samples, expected, strict=True):
        np.testing.assert_allclose(ours.runners_up, theirs.runners_up, rtol=1e-4)


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA graphs")
def test_work_that_cannot_be_captured_runs_eagerly(caplog, monkeypatch):
    monkeypatch.setattr(Graphs, "failed", None)
    counter, collecting = torch.zeros(1, device=TORCH_DEVICE), []

    def work(reads):
        collecting.append(gc.isenabled())
        reads(counter.add_(torch.ones_like(counter)))

    for reads in (len, float, len):
        replay = Graphs().capture(partial(work, reads))
        counter.zero_()
        replay()
        assert counter.item() == 1
    assert collecting == [True, False, True, False, True, True, True]
    assert caplog.text.count("without CUDA graphs") == 1
    torch.cuda.empty_cache()
    assert torch.rand(3, device=TORCH_DEVICE).sum() > 0


@pytest.mark.skipif(ON_GPU, reason="there they are compiled and captured in earnest")
@pytest.mark.parametrize("capability", ["80", "89", "90", "120"])
def test_every_kernel_compiles_and_no_pass_looks_at_a_value(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.torch.ahead_of_time", capability]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    names = """_activate _attend _attend_latent _choose _gated_delta_rule _matmul _norm _pool_keys
        _read_streams _rotate _rotate_and_store _route _score_pools _select_pools _store_index_keys
        _store_inputs _stream_coefficients _summarize _write_streams merge_splits"""
    assert result.stdout.split() == names.split()
