"""NVFP4's global scales follow their rows into fused matrices, experts and shards."""

import numpy as np
import pytest
import torch

from outrider.backends.trial_models import random_tensor
from outrider.models.specs import Matrix
from outrider.weights.types import WeightType
from tests.backends.torch.parallel.rig import replies_of
from tests.backends.torch.rig import weight_of
from tests.support.checkpoints import write_folder
from tests.support.running import ON_GPU, TORCH_DEVICE, relative_error
from tests.weights.nvfp4_files import write_nvfp4

pytestmark = pytest.mark.torch_backend


@pytest.mark.parametrize("floats", [WeightType.F16, *([WeightType.BF16] if ON_GPU else [])])
def test_no_experts_gate_or_up_is_rounded_even_in_16_bits(kernels, floats):
    """Each row of a random tensor has a global scale of its own."""
    weight = weight_of(Matrix("m", 42, 144, experts=2), WeightType.NVFP4, floats, TORCH_DEVICE)
    x = torch.randn(5, 144, generator=torch.manual_seed(0)).to(weight.dtype).float()
    bounds = torch.tensor([0, 2, 5], dtype=torch.int32, device=TORCH_DEVICE)
    results = kernels.gated(x.to(TORCH_DEVICE), weight, "silu", torch.float32, bounds).cpu()
    for expert, rows in enumerate((slice(0, 2), slice(2, 5))):
        stored = random_tensor(f"m/{expert}", (42, 144), WeightType.NVFP4).floats()
        gates, ups = np.hsplit(x[rows].numpy() @ stored.T, 2)
        assert relative_error(results[rows].numpy(), gates / (1 + np.exp(-gates)) * ups) < 1e-5


def test_a_mixture_of_experts_has_the_same_bits_on_two_ranks(tmp_path):
    source = write_folder(tmp_path / "floats", family="mixtral", num_local_experts=4)
    path = write_nvfp4(source, tmp_path / "nvfp4", lambda m: "experts" in m or "_proj" in m)
    assert replies_of(path, 1) == replies_of(path, 2) != replies_of(source, 1)
