"""Every quantized type lies on a device as it is stored, and the matmul reads each weight right."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider import ModelError
from outrider.backends.torch.codings import CODINGS
from outrider.backends.trial_models import random_tensor
from outrider.models.specs import Matrix
from outrider.weights.scaled_blocks import ScaledRows, pack_scaled
from outrider.weights.types import WeightType
from tests.backends.torch.rig import weight_of
from tests.support.running import ON_GPU, TORCH_DEVICE

pytestmark = pytest.mark.torch_backend

FLOATS = [WeightType.F32, WeightType.F16, WeightType.BF16]
each_type = pytest.mark.parametrize("kind", CODINGS, ids=lambda kind: kind.name)
each_dtype = pytest.mark.parametrize("floats", FLOATS, ids=lambda kind: kind.name)


@pytest.fixture
def read(kernels, monkeypatch):
    """Return a function that multiplies a weight's last expert by the identity."""
    from triton import language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from outrider.backends.torch.triton_kernels.tiles import HEIGHTS, TritonTile

    own_cast = InterpreterBuilder.cast_impl

    def cast(builder, source, to):
        """The interpreter's own truncates to bfloat16, and loses its subnormal numbers."""
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return own_cast(builder, source, to)

    def dot(builder, left, right, start, *_precision):
        left, right = (cast(builder, side, tl.float32).data for side in (left, right))
        return TensorHandle(start.data + left @ right, tl.float32)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)

    def weights_of(weight):
        inputs, experts = weight.fused.inputs, weight.fused.experts
        if not ON_GPU:  # The interpreter takes its time for each tile, however large.
            weight.tiles.update(dict.fromkeys(HEIGHTS, TritonTile(512, 32)))
        bounds = torch.tensor([0] * experts + [inputs], dtype=torch.int32, device=TORCH_DEVICE)
        identity = torch.eye(inputs, device=TORCH_DEVICE)
        return kernels.linear(identity, weight, bounds=bounds if experts else None).T.cpu().numpy()

    return weights_of


def two_experts(kind, floats):
    """Neither the experts nor, where the type allows it, the rows end with a band or a stretch."""
    shape = 21, {256: 512, 128: 256}.get(kind.block_size, 160)
    weight = weight_of(Matrix("m", *shape, experts=2), kind, floats, TORCH_DEVICE)
    assert weight.fused.type == kind
    return weight, [random_tensor(f"m/{expert}", shape, kind).floats() for expert in (0, 1)]


def scaled(kind, codes, scales, zero_points):
    """Return a tensor with the same codes in each row, and a scale and a zero point for each."""
    rows, blocks = len(scales), len(codes) // kind.block_size
    numbers = ScaledRows(
        np.tile(np.uint8(codes), (rows, 1)).reshape(rows, blocks, -1),
        np.float32(scales)[:, None].repeat(blocks, axis=1),
        np.uint8(zero_points)[:, None].repeat(blocks, axis=1),
    )
    data, tensor = pack_scaled(numbers, kind).tobytes(), random_tensor("m", (1, len(codes)), kind)
    return replace(tensor, shape=(rows, len(codes)), read=lambda at, count: data[at : at + count])


def uploaded(tensor, floats):
    return weight_of(Matrix("m", *tensor.shape), tensor.type, floats, TORCH_DEVICE, {"m": tensor})


@each_type
def test_planes_hold_the_stored_numbers_exactly(kind):
    weight, stored = two_experts(kind, WeightType.F32)
    rows = torch.arange(42, device=TORCH_DEVICE)
    np.testing.assert_array_equal(weight.floats(rows).cpu(), np.vstack(stored))


@each_dtype
@each_type
def test_the_matmul_rounds_only_a_scale_and_a_weight_to_its_dtype(read, kind, floats):
    weight, (_, stored) = two_experts(kind, floats)
    epsilon = torch.finfo(weight.dtype).eps * (floats != WeightType.F32)
    if kind == WeightType.NVFP4:  # whose global scale multiplies the sums
        epsilon = 4 * np.finfo(np.float32).eps
    # A minimum is rounded too, and float16 is coarse for the smallest scales.
    slack = epsilon * abs(stored).max() * (2 if CODINGS[kind].has_minimums else 1e-2)
    np.testing.assert_allclose(read(weight), stored, rtol=epsilon, atol=slack)


@each_dtype
@pytest.mark.parametrize("kind", [WeightType.FP8_G128, WeightType.INT8_G32, WeightType.INT4_G128])
def test_every_code_is_read_exactly_with_any_zero_point(read, kind, floats):
    """The scales are powers of two, one of them so small that FP8's usual ones are larger."""
    top, is_float = 2 ** CODINGS[kind].bits - 1, kind == WeightType.FP8_G128
    codes = [0 if is_float and code & 127 == 127 else code & top for code in range(256)]
    tensor = scaled(kind, codes, [1, -0.25, 0, 2**-14, 64], [0, top, 3, top // 2, top - 2])
    np.testing.assert_array_equal(read(uploaded(tensor, floats)), tensor.floats())


@each_dtype
def test_a_code_at_its_zero_point_is_zero_whatever_the_scale(read, floats):
    tensor = scaled(WeightType.INT4_G32, [11] * 32, [0.0123, -0.777], [11, 11])
    assert not read(uploaded(tensor, floats)).any()


def test_a_scale_that_would_overflow_in_a_kernel_is_refused():
    tensor = scaled(WeightType.INT4_BF16, [8] * 32, [1, -(2**30)], [8, 8])
    with pytest.raises(ModelError, match="too large a number"):
        uploaded(tensor, WeightType.BF16)


@each_type
def test_the_planned_size_is_that_of_the_planes_and_near_the_stored_one(kind):
    weight = weight_of(Matrix("m", 16, 4096), kind, WeightType.BF16, "meta")
    planes = weight.numbers._replace(codebook=None)
    assert weight.fused.size == sum(plane.nbytes for plane in planes if plane is not None)
    bits = 8 * kind.block_bytes / kind.block_size
    most = 1.41 if kind == WeightType.TQ1_0 else 1.25 if bits < 4 else 1.05
    assert weight.fused.size <= most * kind.bytes_of(16 * 4096)


@pytest.mark.skipif(ON_GPU, reason="there they are compiled in earnest")
def test_every_type_compiles_and_fits_a_card(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.torch.compiled_types"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
