"""KDA, hyper-connections, clamped SwiGLU, indexers, MLA and n-grams, with both sets of kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider import ConfigError
from outrider.backends.extra_trial_models import EXTRA_TRIALS, EarlierRows, SparseLatents, Streams
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Segment
from outrider.backends.torch import by_row, self_check
from outrider.backends.torch.kernels import AttentionMetadata, IndexerMetadata, Selection
from outrider.backends.torch.pages import Pages
from outrider.backends.torch.tables import TableShape
from outrider.backends.trial_models import EveryOp, Trial
from outrider.models.specs import Indexer, LatentAttention, Vector
from outrider.weights.types import WeightType
from tests.backends.torch.rig import device_of, ragged_batches, reference_of, runner_of, spoiled
from tests.support.running import ON_GPU, TORCH_DEVICE, relative_error

pytestmark = pytest.mark.torch_backend

KERNELS = "outrider.backends.torch.triton_kernels"
# The interpreter's products know no bfloat16.
DTYPES = [torch.float16, *([torch.float32, torch.bfloat16] if ON_GPU else [])]


def sent(*tensors):
    return [each.to(TORCH_DEVICE) for each in tensors]


@pytest.mark.parametrize("architecture", EXTRA_TRIALS)
def test_by_row_matches_the_reference(architecture):
    trial = Trial.of(architecture(), WeightType.F32)
    runner = spoiled(runner_of(trial, device_of(), capacity=trial.capacity))
    assert trial.error_of(runner.all_logits(trial.batch)) < 1e-5


@pytest.mark.parametrize("architecture", EXTRA_TRIALS)
def test_triton_matches_the_reference(kernels, architecture):
    trial = Trial.of(architecture(), WeightType.F32)
    runner = spoiled(runner_of(trial, device_of(kernels, TORCH_DEVICE, pads=ON_GPU)))
    expected = reference_of(trial)
    for batch in ragged_batches(*([(9, 2), (7, 5), (3, 1)] if ON_GPU else [(4, 1)])):
        assert relative_error(runner.all_logits(batch), expected.all_logits(batch)) < 1e-5


def test_the_self_check_tries_these_kernels_only_for_a_model_that_uses_them(monkeypatch):
    self_check.require_own_kernels_right(device_of(), WeightType.BF16, SparseLatents())
    monkeypatch.setattr(by_row, "write_streams", lambda streams, *_: streams)
    self_check.require_own_kernels_right(device_of(), WeightType.BF16, EveryOp())
    with pytest.raises(ConfigError, match="Streams is off by"):
        self_check.require_own_kernels_right(device_of(), WeightType.BF16, SparseLatents())


@pytest.mark.parametrize("architecture", [Streams, SparseLatents, EarlierRows])
def test_a_pass_reads_no_value_and_its_memory_is_the_same_at_any_context(kernels, architecture):
    """Memory for passes is measured at a context of one, on tensors that have no values."""
    from outrider.backends.torch.pass_memory import _PeakMemory
    from outrider.backends.torch.triton_kernels.launching import without_launching

    trial, peaks = Trial.of(architecture(), WeightType.F32), []
    for positions in 1, 128 << 10:
        capacity = Capacity(rows=2048, positions=positions, pages=0)
        with without_launching():
            runner = runner_of(trial, device_of(kernels, "meta", pads=True), capacity=capacity)
            with _PeakMemory() as memory:
                runner._compute(TableShape(2048, 16))
        peaks.append(memory.peak)
    assert 0 < peaks[0] == peaks[1]


def test_a_rejected_draft_and_a_fork_reopen_a_pool(request):
    device = device_of(pads=True)
    if ON_GPU:
        device = device_of(request.getfixturevalue("kernels"), TORCH_DEVICE, True, True)
    trial = Trial.of(SparseLatents(), WeightType.F32)
    runner, tokens = spoiled(runner_of(trial, device, WeightType.BF16)), trial.batch[0].tokens
    whole = runner.all_logits([Segment(tokens[:40], 0, [4, 0, 2], 40)]).copy()
    runner.copy_page(0, 5)
    for start in range(18, 40, 3):
        runner.all_logits([Segment([7] * 7, start, [4, 5, 6], 1)])
        own = tokens[start : min(start + 3, 40)]
        batch = [Segment([1, 2], 0, [7], 0), Segment(own, start, [4, 5, 6], len(own))]
        np.testing.assert_array_equal(runner.all_logits(batch), whole[start : start + 3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pools_key_is_made_whenever_its_last_position_is_stored(kernels, dtype):
    indexer = Indexer(
        layer=0, heads=1, head_size=10, pool_size=4, chosen_pools=1, gate_bias=Vector("", 0)
    )
    capacity, random = Capacity(rows=1, positions=1, pages=1), torch.manual_seed(0)
    expected, pools = (
        Pages([indexer], capacity, dtype, torch.device(place)).index_cache(indexer).fill_(torch.nan)
        for place in ("cpu", TORCH_DEVICE)
    )
    gate_bias = torch.randn(40, generator=random)
    for slots in [4, 5, 6, 7, 8, 9], [6, 7, 10, 11, 12]:
        keys, gates = torch.randn(len(slots), 20, generator=random).chunk(2, dim=1)
        slots = torch.tensor(slots, dtype=torch.int32)
        by_row.store_index_keys(keys, gates, gate_bias, expected, slots)
        kernels.store_index_keys(*sent(keys, gates, gate_bias, pools, slots))
        torch.testing.assert_close(pools.cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_indexer_selects_exactly_and_the_lower_pool_wins_a_tie(kernels, monkeypatch, dtype):
    """Small whole numbers make every score exact, and many of them equal, negative or zero."""
    heads, size, chosen, length = (32, 128, 512, 40_000) if ON_GPU else (3, 5, 6, 160)
    if not ON_GPU:  # so that every loop turns more than once
        for name, value in {"_SCORERS": 2, "_SCORED": 16, "_COMPARED": 32, "_MERITS": 256}.items():
            monkeypatch.setattr(f"{KERNELS}.indexer.{name}", value)
    sizes = {"heads": heads, "head_size": size, "pool_size": 4, "chosen_pools": chosen}
    indexer, random = Indexer(layer=0, gate_bias=Vector("", 0), **sizes), torch.manual_seed(0)
    pages = torch.randperm(length // 16, generator=random).int()
    capacity = Capacity(rows=1, positions=length, pages=len(pages))
    pools = Pages([indexer], capacity, dtype, torch.device("cpu")).index_cache(indexer)
    pools[:, :-1], pools[:, -1] = (
        torch.nan,
        torch.randint(-1, 2, (len(pools), size), generator=random),
    )
    positions = [2, 4 * chosen + 2, 4 * chosen + 3, *range(length - 5, length)]
    positions = torch.tensor(positions, dtype=torch.int32)
    queries = torch.randint(-1, 2, (len(positions), heads * size), generator=random).float()
    weights = torch.randint(-2, 3, (len(positions), heads), generator=random).float()
    weights[-2], weights[-1] = 0, -1

    tensors = queries, weights, pools, positions, 0 * positions, pages
    expected = by_row.select_positions(*tensors[:3], IndexerMetadata(*tensors[3:], length), indexer)
    tensors = sent(*tensors)
    result = kernels.select_positions(*tensors[:3], IndexerMetadata(*tensors[3:], length), indexer)
    assert result.counts.tolist() == expected.counts.tolist()
    for row, count in enumerate(expected.counts):
        assert result.slots[row, :count].tolist() == expected.slots[row, :count].tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_heads_attention_is_the_same_for_any_number_of_heads_and_rows(
    kernels, monkeypatch, dtype, is_sparse
):
    """The first row has more chunks than there are splits, and the second leaves some empty."""
    heads, size, key_size, most = (64, 512, 64, 2051) if ON_GPU else (18, 24, 6, 530)
    layer = LatentAttention(layer=0, heads=heads, latent_size=size, scale=0.1, key_size=key_size)
    random, pages = torch.manual_seed(0), most // 16 + 1
    queries, key_queries, entries = (
        torch.randn(*shape, generator=random).to(dtype)
        for shape in [(2, heads * size), (2, heads * key_size), (16 * pages + 16, size + key_size)]
    )
    entries[:16] = torch.nan
    counts, zeros = torch.tensor([most, 70]).int(), torch.zeros(2).int()
    listed = 1 + torch.randperm(pages, generator=random).int()
    metadata = AttentionMetadata(zeros, counts + 2, *[zeros] * 4, listed)
    slots = by_row.slots_of(listed, torch.arange(2, most + 2)).int().repeat(2, 1)
    slots[1, 70:] = 0
    selection = Selection(slots, counts) if is_sparse else None
    expected = by_row.attend_latent(queries, key_queries, entries, metadata, selection, layer)

    queries, key_queries, entries = sent(queries, key_queries, entries)
    cache = entries, AttentionMetadata(*sent(*metadata)), selection and Selection(*sent(*selection))
    whole = kernels.attend_latent(queries, key_queries, *cache, layer)
    error = relative_error(whole.float().cpu(), expected.float())
    assert error < max(torch.finfo(dtype).eps, 1e-5)
    monkeypatch.setattr(f"{KERNELS}.latent_attention._MANY_ROWS", 1)
    last_heads = queries[:, -5 * size :], key_queries[:, -5 * key_size :]
    share = kernels.attend_latent(*last_heads, *cache, replace(layer, heads=5))
    assert share.equal(whole[:, -5 * size :])
