"""The launches and the memory of a pass, which can be counted without a GPU."""

from collections import Counter
from unittest import mock

import pytest
import torch

from outrider.api.config import Config
from outrider.backends.model_runner import Capacity
from outrider.backends.torch.model_runner import TorchRunner
from outrider.backends.torch.weights import DeviceWeights
from outrider.loading.plan import plan_load
from tests.backends.torch.rig import device_of
from tests.support.checkpoints import write_folder
from tests.support.running import ON_GPU, TORCH_DEVICE

pytestmark = [pytest.mark.torch_backend, pytest.mark.usefixtures("kernels")]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Qwen3 with two layers, and with three."""
    folders = (
        write_folder(tmp_path_factory.mktemp("qwen3"), family="qwen3", num_hidden_layers=layers)
        for layers in (2, 3)
    )
    place = {"backend": "torch", "device": TORCH_DEVICE, "dtype": "float16"}
    return [plan_load(Config(model=str(folder), **place)).target.plan for folder in folders]


def peak_bytes(plan, rows):
    from outrider.backends.torch import pass_memory

    return pass_memory.peak_bytes(plan, rows)


def launches_of(plan):
    with mock.patch("triton.runtime.jit.KernelInterface.__getitem__", autospec=True) as launch:
        from outrider.backends.torch import pass_memory

        with mock.patch.object(pass_memory, "without_launching", mock.MagicMock()):
            peak_bytes(plan, 8)
    return Counter(call.args[0].fn.__name__ for call in launch.call_args_list)


def test_a_layer_takes_nine_kernels(plans):
    fewer, more = map(launches_of, plans)
    attention = {"_rotate_and_store": 1, "_attend": 1, "merge_splits": 1}
    assert more - fewer == {"_norm": 2, "_matmul": 4, **attention}


def test_memory_grows_with_the_rows_and_not_with_the_layers(plans):
    shallow, deep = (peak_bytes(plan, 1024) for plan in plans)
    assert shallow > 1024 * plans[0].architecture.vocab_size * 4
    assert deep == pytest.approx(shallow, rel=0.02)
    assert peak_bytes(plans[0], 2048) == pytest.approx(2 * shallow, rel=0.05)


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA's allocator")
def test_a_real_pass_takes_the_memory_that_was_measured(plans, kernels):
    plan, device = plans[0], device_of(kernels, TORCH_DEVICE, pads=True)
    weights, capacity = (
        DeviceWeights(plan.weights, device.place),
        Capacity(rows=2048, positions=1, pages=0),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    TorchRunner(device, plan.architecture, weights, capacity, torch.float16)
    taken = torch.cuda.max_memory_allocated() - before
    assert taken == pytest.approx(peak_bytes(plan, 2048), rel=0.25)
