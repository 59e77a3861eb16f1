"""On every back end, a leaf has the bits that its token would have at its position."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.model_runner import Slot
from outrider.backends.trial_models import Recurrent, Trial
from outrider.jit.instruction_sets import choose
from outrider.models.specs import AttentionSpec, HiddenStateCache, LatentAttention, Matrix, Rope
from outrider.weights.types import WeightType
from tests.backends.torch.conftest import kernels as kernels
from tests.backends.torch.rig import device_of, reference_of, runner_of
from tests.support.running import INSTRUCTION_SETS, ON_GPU, TORCH_DEVICE


@dataclass(frozen=True)
class EveryKindOfSlot:
    has_latents: bool = True
    vocab_size, max_positions = 32, 72

    def forward(self, ops):
        queries, keys, values = (ops.scale(ops.embed(Matrix(n, 32, 80)), 16.0) for n in "qkv")
        ops.store_hidden(ops.embed_positions(Matrix("p", 72, 32), 0), HiddenStateCache("h", 32))
        full = AttentionSpec(
            layer=0, heads=2, kv_heads=2, head_size=40, scale=0.1, rope=Rope((0.3,) * 4)
        )
        layers = full, replace(full, layer=1, window=7, windowed=True)
        parts = [ops.attend(queries, keys, values, layer) for layer in layers]
        if self.has_latents:
            latent = LatentAttention(layer=2, heads=1, latent_size=80, scale=0.1, key_size=80)
            parts.append(ops.attend_latent(queries, values, None, latent, queries, keys))
        return ops.output_rows(ops.concat(*parts, ops.load_hidden(HiddenStateCache("h", 32))))


@pytest.fixture(
    params=[
        "reference",
        *INSTRUCTION_SETS,
        "int8",
        *(
            pytest.param(name, marks=pytest.mark.torch_backend)
            for name in ("by_row", "by_row int8", "triton", "triton int8")
        ),
    ]
)
def name(request):
    return request.param


@pytest.fixture
def trial(name):
    """Latents are never kept in 8 bits."""
    return Trial.of(EveryKindOfSlot(has_latents="int8" not in name), WeightType.F32)


@pytest.fixture
def runner(request, name, trial):
    int8 = "int8" in name
    if name == "reference":
        return reference_of(trial)
    if not name.startswith(("by_row", "triton")):
        library = load_library(choose(INSTRUCTION_SETS[0] if int8 else name), *[True] * int8)
        return trial_runner(CpuBackend(library, threads=1), trial, None)
    device = device_of(pads=True)
    if name.startswith("triton"):
        device = device_of(request.getfixturevalue("kernels"), TORCH_DEVICE, ON_GPU, ON_GPU)
    return runner_of(trial, replace(device, int8_kv=int8), WeightType.F16, trial.capacity)


def test_leaves_on_both_sides_of_a_chunks_end(runner, trial):
    [whole] = trial.batch
    text, start = whole.tokens, 61

    def logits(tokens, start, **fields):
        segment = replace(whole, tokens=tokens, start=start, outputs=len(tokens), **fields)
        return runner.all_logits([segment]).copy()

    def slot(position):
        return Slot.of(position, whole.pages, whole.window_table)

    expected = logits(text[:66], 0)
    for position in (62, 63, 64):
        logits(text[start:66], start)
        # The chain goes wrong where the second of three leaves is right.
        chain = [*text[start:position], 9, 9, 9, 9][:5]
        tree = logits([*chain, 8, text[position], 7], start, leaves=[62, position, 65])
        np.testing.assert_array_equal(tree[: position - start], expected[start:position])
        np.testing.assert_array_equal(tree[6], expected[position])
        runner.copy_slot(slot(start + 6), slot(position))
        [after] = logits([text[position + 1]], position + 1)
        np.testing.assert_array_equal(after, expected[position + 1])


@pytest.mark.parametrize(
    ("model", "leaf"), [(Recurrent(), 1), (EveryKindOfSlot(), 0), (EveryKindOfSlot(), 2)]
)
def test_a_leaf_that_cannot_run_is_refused(model, leaf):
    trial = Trial.of(model, WeightType.F32)
    runner = trial_runner(CpuBackend(load_library(choose(INSTRUCTION_SETS[0])), 1), trial, None)
    with pytest.raises(ValueError, match=r"lea[fv]"):
        runner.all_logits(
            [replace(trial.batch[0], tokens=[1, 2, 3], outputs=1, saves=(), leaves=[leaf])]
        )
