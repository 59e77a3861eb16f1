"""NVFP4 as ModelOpt, compressed-tensors and GGUF store it."""

import gguf
import numpy as np
import pytest
import torch

from outrider import ModelError
from outrider.weights.quantization import decode
from outrider.weights.types import WeightType
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.running import TORCH, loaded, random_tokens, relative_error, run_in_chunks
from tests.support.weight_files import opened, write_weights
from tests.weights.nvfp4_files import CONFIGS, quantized, write_nvfp4

WEIGHT = torch.randn(6, 48, generator=torch.Generator().manual_seed(0))
WEIGHT *= torch.logspace(-6, 0, 6)[:, None]  # The first rows' scales are subnormal.
MODELOPT, _ = quantized(WEIGHT)


def folder_of(path, parts, **options):
    tensors = {f"m.{part}": tensor for part, tensor in parts.items() if tensor is not None}
    return write_weights(path, tensors, **options)


def scales_of(byte):
    return torch.full((6, 3), byte, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize("writer", CONFIGS)
def test_a_module_in_several_shards_is_one_matrix_that_reads_from_any_row_or_byte(tmp_path, writer):
    parts, expected = quantized(WEIGHT, writer)
    [tensor] = opened(
        folder_of(tmp_path, parts | {"k_scale": torch.ones(())}, shards=3)
    ).tensors.values()
    assert (tensor.name, tensor.type) == ("m.weight", WeightType.NVFP4)
    np.testing.assert_array_equal(tensor.floats(), expected)
    np.testing.assert_array_equal(tensor.part(2, (3, 48)).floats(), expected[2:5])
    for picked in 4, np.array([[5, 0], [1, 3]]):  # as a head reads its target's output matrix
        np.testing.assert_array_equal(
            decode(tensor.rows(0, 6)[picked], tensor.type), expected[picked]
        )
    whole = tensor.rows(0, 6).tobytes()
    for start in range(0, len(whole) - 41, 13):
        assert tensor.read(start, 41) == whole[start : start + 41]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_2": None}, r"m has .* but ModelOpt's NVFP4 needs .*weight_scale_2 \(F32\)"),
        ({"weight": WEIGHT}, r"NVFP4 needs weight \(U8\)"),
        ({"weight_scale": torch.ones(6, 3)}, r"has .* weight_scale \(F32\)"),
        ({"weight_scale": scales_of(1)[:5]}, r"\[5, 3\] are not those of an NVFP4 matrix"),
        ({"weight_scale": scales_of(1).flatten()}, "not those of an NVFP4 matrix"),
        ({"weight_scale_2": torch.ones(6)}, "one global scale"),
        ({"weight_scale": scales_of(0x7F)}, "m.weight is damaged: a block's scale is NaN"),
        ({"weight_scale": scales_of(0xB8)}, "or negative"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, "global scale is NaN"),
        ({"weight_scale_2": torch.tensor(1e36)}, "out of range"),
        ({"weight_scale_2": torch.tensor(-0.5)}, "global scale is negative"),
        ({"weight_scale_2": torch.tensor(0.0)}, "global scale is zero"),
    ],
)
def test_a_damaged_module(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        opened(folder_of(tmp_path, MODELOPT | changes)).tensors["m.weight"].floats()


@pytest.mark.parametrize(
    "zeros", [{"weight_scale": scales_of(0)}, {"weight": torch.full_like(MODELOPT["weight"], 0x80)}]
)
def test_a_matrix_of_zeros_may_have_a_global_scale_of_zero(tmp_path, zeros):
    parts = MODELOPT | zeros | {"weight_scale_2": torch.tensor(0.0)}
    assert not opened(folder_of(tmp_path, parts)).tensors["m.weight"].floats().any()


def test_a_matrix_that_a_family_stores_transposed_cannot_be_quantized(tmp_path):
    with pytest.raises(ModelError, match="must be unquantized"):
        opened(folder_of(tmp_path, MODELOPT)).tensors["m.weight"].transposed()


@pytest.mark.parametrize("divisor", [0.0, torch.inf, -2.0])
def test_a_global_scale_that_cannot_divide(tmp_path, divisor):
    parts = quantized(WEIGHT, "compressed-tensors")[0]
    folder = folder_of(tmp_path, parts | {"weight_global_scale": torch.tensor([divisor])})
    with pytest.raises(ModelError, match="negative" if divisor < 0 else "out of range"):
        opened(folder).tensors["m.weight"].floats()


def test_each_matrix_of_a_stack_keeps_its_global_scale(tmp_path):
    parts, expected = zip(*(quantized(WEIGHT * n) for n in (1, 3, 7)), strict=True)
    stacked = {part: torch.stack([each[part] for each in parts]) for part in MODELOPT}
    [tensor] = opened(folder_of(tmp_path, stacked)).tensors.values()
    np.testing.assert_array_equal(tensor.floats(), torch.stack(expected))


def test_gguf_experts_each_get_their_own_global_scale(tmp_path):
    kind, scales = gguf.GGMLQuantizationType.NVFP4, np.float32([0.5, 0, 32])
    blocks = np.random.default_rng(0).integers(0, 256, (3, 20, 2, 36), np.uint8)
    blocks[..., :4] = np.resize(np.arange(128), (3, 20, 2, 4))
    blocks[1, ..., 4:] = 0  # Only this expert may have a scale of zero.
    blocks = blocks.reshape(3, 20, 72)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("bare.weight", blocks[0], raw_dtype=kind)
    writer.add_tensor("experts.weight", blocks, raw_dtype=kind)
    writer.add_tensor("experts.scale", scales)
    writer.add_tensor("experts.input_scale", scales + 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    bare, experts = opened(tmp_path / "m.gguf").tensors.values()
    expected = gguf.dequantize(blocks, kind)
    np.testing.assert_array_equal(bare.floats(), expected[0])
    np.testing.assert_array_equal(experts.floats(), expected * scales[:, None, None])
    np.testing.assert_array_equal(experts.part(40, (20, 128)).floats(), expected[2] * 32)


@pytest.mark.parametrize("writer", CONFIGS)
@pytest.mark.parametrize("backend", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)])
def test_a_model_runs_as_transformers_runs_its_floats(tmp_path, writer, backend):
    """Its MLP ends inside a CPU block, and one of the fused queries, keys and values is floats."""
    folder, floats, tokens = tmp_path / "nvfp4", tmp_path / "floats", random_tokens(20)
    source = write_folder(tmp_path / "source", intermediate_size=80)
    write_nvfp4(source, folder, lambda m: m.endswith("_proj") and "k_" not in m, writer, floats)
    expected = oracle_logits(floats, tokens)
    assert relative_error(oracle_logits(source, tokens), expected) > 0.01
    with loaded(folder, **backend | {"quantization": "none", "dtype": "float32"}) as model:
        logits = run_in_chunks(model.runner, tokens)
        assert relative_error(logits, expected) < 1e-4
        np.testing.assert_array_equal(run_in_chunks(model.runner, tokens, chunk=3), logits)
