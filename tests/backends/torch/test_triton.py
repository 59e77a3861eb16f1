"""Each Triton kernel: run by the interpreter, and compiled for an H100 that need not be there."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider.backends import reference
from outrider.backends.torch import by_row
from outrider.backends.torch.kernels import Sight
from outrider.backends.trial_models import EveryOp, OneProduct, OpsOfHeads, Trial
from outrider.core.batch import Segment
from outrider.core.ops import Attention, Rotation, Routing
from tests.backends.torch.rig import device_of, program_of, ragged_batches, reference_of
from tests.support.running import relative_error

pytestmark = pytest.mark.torch_backend


@pytest.fixture(scope="module")
def kernels():
    """Triton decides between compiling and interpreting when it is first imported."""
    assert os.environ.get("TRITON_INTERPRET") == "1", "run these by `make test-torch`"
    from outrider.backends.torch import triton_kernels

    return triton_kernels


def random(*shape):
    return torch.randn(*shape, generator=torch.manual_seed(sum(shape)))


@pytest.mark.parametrize("architecture", [EveryOp, OpsOfHeads])
def test_a_ragged_batch_through_every_op_matches_the_reference(kernels, architecture):
    trial = Trial.of(architecture(), Type.F32)
    program, expected = program_of(trial, device_of(kernels)), reference_of(trial)
    for batch in ragged_batches((3, 1), (2, 1)):
        assert relative_error(program.run(batch), expected.run(batch)) < 1e-5


def test_every_op_is_bit_identical_across_row_counts(kernels):
    program, tokens = program_of(Trial.of(EveryOp(), Type.F32), device_of(kernels)), [4, 9, 4, 1]
    together = program.run([Segment(tokens, 0, [2], 4)]).copy()
    apart = [program.run([Segment([t], at, [5], 1)]).copy() for at, t in enumerate(tokens)]
    np.testing.assert_array_equal(np.vstack(apart), together)


@pytest.mark.parametrize(
    ("kind", "floats", "tolerance"),
    [
        (Type.F32, Type.F32, 1e-5),
        (Type.F16, Type.F16, 1e-3),
        (Type.Q8_0, Type.F32, 1e-5),
        (Type.Q4_0, Type.F32, 1e-5),
    ],
)
def test_a_product_is_right_and_the_same_in_any_tile(kernels, kind, floats, tolerance):
    trial = Trial.of(OneProduct(), kind)
    program, [segment] = program_of(trial, device_of(kernels), floats), trial.batch
    whole = program.run(trial.batch).copy()
    assert trial.error_of(whole) < tolerance
    for count in (1, 5, 17):
        last_rows = replace(segment, tokens=segment.tokens[-count:], outputs=count)
        np.testing.assert_array_equal(program.run([last_rows]), whole[-count:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_over_many_chunks_reads_only_what_a_row_sees(kernels, dtype):
    layer = Attention(layer=0, heads=6, kv_heads=2, head_size=24, scale=0.3, rotation=Rotation())
    pages = torch.randperm(45, generator=torch.manual_seed(0)).int()
    stored, queries = random(45 * 16, 2, 2, 24).to(dtype), random(3, 6 * 24)
    for page, unseen in ((pages[0], slice(0, 3)), (pages[43], slice(12, 16))):
        stored[page * 16 :][unseen] = torch.nan
    spans = torch.tensor([[3, 700, 0], [130, 193, 0], [5, 6, 1]], dtype=torch.int32).T.contiguous()
    result = kernels.attend(queries, stored, Sight(*spans, pages), layer)
    expected = by_row.attend(queries, stored, Sight(*spans, pages), layer)
    torch.testing.assert_close(result, expected, atol=4 * torch.finfo(dtype).eps, rtol=1e-5)
    assert kernels.attend(queries[1:2], stored, Sight(*spans[:, 1:2], pages), layer).equal(
        result[1:2]
    )


@pytest.mark.parametrize(
    "routing",
    [
        Routing(experts=12, chosen=3, normalized=False),
        Routing(experts=15, chosen=4, scoring="sigmoid", scale=2.5, groups=3, chosen_groups=2),
        Routing(experts=6, chosen=2, scoring="sigmoid", groups=6, chosen_groups=3),
    ],
)
def test_routing_matches_the_reference_even_in_ties(kernels, routing):
    logits = torch.cat([random(6, routing.experts), torch.zeros(1, routing.experts)])
    for bias in (None, random(routing.experts) / 4):
        expected = by_row.route(logits, bias, routing)
        torch.testing.assert_close(kernels.route(logits, bias, routing), expected)


@pytest.mark.parametrize("function", ["silu", "gelu", "relu"])
def test_activations_of_wide_rows(kernels, function):
    x, times = (4 * random(2, 2200)).split(1100, dim=1)
    for factor in (None, times):
        expected = by_row.activate(x, function, factor)
        torch.testing.assert_close(kernels.activate(x, function, factor), expected)


def test_a_draw_meets_the_same_noise_as_on_the_cpu(kernels):
    logits, keys = random(5000), [*range(10), 2**31, 2**63 + 5, 2**64 - 1]
    for floor in (-np.inf, 2.0):
        tokens = [kernels.draw(logits, 0.9, floor, key) for key in keys]
        assert tokens == [reference.draw(logits.numpy(), 0.9, floor, key) for key in keys]


def test_every_kernel_compiles_for_sm_90_and_no_pass_looks_at_a_value(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.torch.ahead_of_time"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    names = "_activate _merge _norm _perturb _product _rotate _route _split _store"
    assert result.stdout.split() == names.split()
