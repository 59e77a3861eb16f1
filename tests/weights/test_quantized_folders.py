"""FP8, compressed-tensors' integers, AWQ and GPTQ: read exactly, or refused by name."""

import json
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import ModelError
from outrider.api.config import Config
from outrider.loading.resolve import resolve_target
from outrider.models.registry import build_model
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json, oracle_logits, write_folder
from tests.support.families import EXPERTS
from tests.support.modern.latent import CASES
from tests.support.running import TORCH, loaded, random_tokens, relative_error, run_in_chunks
from tests.support.weight_files import opened, write_weights
from tests.weights.quantized_files import (
    FORMATS,
    compressed,
    fp8,
    gptq,
    integers,
    words,
    write_quantized,
)


def matrix(*shape):
    """Random weights whose scales differ from row to row, and from group to group."""
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return weights * torch.logspace(-2, 0, shape[-2])[:, None] * torch.linspace(1, 3, shape[-1])


def folder_of(path, parts, config, **options):
    tensors = {f"m.{part}": tensor for part, tensor in parts.items() if tensor is not None}
    write_weights(path, tensors, **options)
    edit_json(path / "config.json", quantization_config=config)
    return path


def module(path, name, shape=(136, 384), config=None, **changes):
    parts, floats = FORMATS[name].write(matrix(*shape))
    folder = folder_of(path, parts | changes, FORMATS[name].config | (config or {}), shards=2)
    return opened(folder).tensors["m.weight"], floats.numpy()


@pytest.mark.parametrize("inputs", [384, 192])  # An even split of 192 in two would be wrong.
@pytest.mark.parametrize("name", FORMATS)
def test_a_module_is_one_exact_matrix_that_reads_from_any_row_or_byte(tmp_path, name, inputs):
    tensor, expected = module(tmp_path, name, (136, inputs))
    np.testing.assert_array_equal(tensor.floats(), expected)
    np.testing.assert_array_equal(tensor.part(123, (10, inputs)).floats(), expected[123:133])
    whole = tensor.rows(0, 136).tobytes()
    for start in range(0, len(whole) - 700, 4099):
        assert tensor.read(start, 700) == whole[start : start + 700]


@pytest.mark.parametrize("name", ["w4a16", "w4a16-32-bf16", "w4a16-32-f16", "awq", "gptq"])
def test_the_usual_four_bit_formats_take_about_their_files_size(tmp_path, name):
    tensor, _ = module(tmp_path, name)
    stored = sum(part.nbytes for part in FORMATS[name].write(matrix(136, 384))[0].values())
    assert 136 * tensor.row_bytes < 1.05 * stored


@pytest.mark.parametrize("name", [n for n in FORMATS if not n.startswith(("awq", "gptq"))])
def test_a_stack_of_experts(tmp_path, name):
    tensor, expected = module(tmp_path, name, (3, 132, 192))
    np.testing.assert_array_equal(tensor.floats(), expected)
    np.testing.assert_array_equal(tensor.part(140, (5, 192)).floats(), expected[1, 8:13])


@pytest.mark.parametrize("block", [(128, 128), (144, 0)])
def test_transformers_fused_experts(tmp_path, block):
    parts, expected = fp8(block)(matrix(2, 288, 256))
    name = "mlp.experts.gate_up_proj"
    tensors = {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale"]}
    write_weights(tmp_path, tensors | {f"{name}_activation_scale": torch.ones(2)})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    [tensor] = opened(tmp_path).tensors.values()
    assert tensor.name == name
    np.testing.assert_array_equal(tensor.floats(), expected)


@pytest.mark.parametrize("inputs", [384, 192])
def test_only_fp8_in_square_blocks_can_be_stored_transposed(tmp_path, inputs):
    tensor, expected = module(tmp_path / "square", "fp8-block", (2, 256, inputs))
    np.testing.assert_array_equal(tensor.transposed().floats(), expected.swapaxes(1, 2))
    for name, outputs in ("fp8-channel", 256), ("fp8-block", 136), ("w8a8", 256):
        with pytest.raises(ModelError, match="must be unquantized, or FP8 in whole, square"):
            module(tmp_path / name, name, (outputs, inputs))[0].transposed().floats()


def test_the_shards_of_a_table_share_its_scale(tmp_path):
    parts, expected = fp8((0, 0))(matrix(8, 32))
    shards = {f"table.shard_{n}.weight": x.clone() for n, x in enumerate(parts["weight"].chunk(2))}
    write_weights(tmp_path, shards | {"table.weight_scale": parts["weight_scale"][0]})
    tensors = opened(tmp_path).tensors
    np.testing.assert_array_equal(np.vstack([tensors[name].floats() for name in shards]), expected)


@pytest.mark.parametrize("name", ["w4a16", "w8a16"])
def test_where_a_config_mixes_widths_each_module_gives_its_own(tmp_path, name):
    groups = {bits: {"weights": {"num_bits": int(bits)}} for bits in "48"}
    tensor, expected = module(tmp_path, name, config={"config_groups": groups})
    np.testing.assert_array_equal(tensor.floats(), expected)


def test_a_gptq_zero_point_of_zero_wraps_around(tmp_path):
    parts, expected = FORMATS["gptq"].write(matrix(8, 128).abs())
    assert (parts["qzeros"] == -1).all()
    tensor = opened(folder_of(tmp_path, parts, FORMATS["gptq"].config)).tensors["m.weight"]
    np.testing.assert_array_equal(tensor.floats(), expected)


def test_gptq_needs_its_version_from_the_config_or_its_own_file(tmp_path):
    parts, expected = FORMATS["gptq-v2"].write(matrix(8, 64))
    write_weights(tmp_path, {f"m.{part}": tensor for part, tensor in parts.items()})
    with pytest.raises(ModelError, match="looks like GPTQ, but no config says so"):
        opened(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "format": "gptq_v2"}')
    second = opened(tmp_path)
    np.testing.assert_array_equal(second.tensors["m.weight"].floats(), expected)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq"})
    assert opened(tmp_path).content_digest != second.content_digest


NAN_CODES = torch.full((136, 384), 0xFF, dtype=torch.uint8).view(torch.float8_e4m3fn)
SHUFFLED = (torch.arange(384) % 3).int()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8-block", {"weight_scale_inv": None}, r"m has .* but FP8 needs .*weight_scale"),
        ("fp8-block", {"weight": matrix(136, 384)}, r"FP8 needs weight \(F8_E4M3\)"),
        ("fp8-block", {"weight": NAN_CODES}, "m.weight is damaged: a weight is NaN"),
        ("fp8-block", {"weight": NAN_CODES.view(torch.float8_e5m2)}, "type F8_E5M2"),
        ("fp8-block", {"weight_scale_inv": torch.ones(3, 2)}, r"\[3, 2\] are not those of"),
        ("fp8-block", {"weight_scale_inv": torch.ones(2)}, r"\[2\] are not those of"),
        ("fp8-block", {"weight_scale_inv": torch.full((2, 3), 1e37)}, "out of range"),
        ("mxfp8", {"weight_scale": torch.full((136, 12), 255).byte()}, "a scale is NaN"),
        ("fp8-channel", {"weight_scale": torch.ones(136, 24)}, "in groups of 16"),
        ("w4a16", {"weight_scale": torch.full((136, 3), torch.nan)}, "a scale is NaN"),
        ("w4a16", {"weight_scale": torch.ones(136, 0)}, "weight_scale is empty"),
        ("w4a16", {"weight_shape": None}, "pack-quantized format needs"),
        ("w4a16", {"weight_g_idx": SHUFFLED}, "weight_g_idx shows act-order"),
        ("w4a16-asym", {"weight_zero_point": torch.ones(136, 6).int()}, "are not those of"),
        ("awq", {"qzeros": None}, "AWQ or GPTQ needs"),
        ("awq", {"qweight": torch.ones(136, 48).int()}, "are not those of a matrix of AWQ"),
        ("gptq", {"qzeros": torch.ones(3, 9).int()}, "are not those of"),
        ("gptq", {"g_idx": SHUFFLED}, "g_idx shows act-order"),
    ],
)
def test_a_damaged_module(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        module(tmp_path, name, **changes)[0].floats()


@pytest.mark.parametrize("name", ["w4a16-asym", "w8a8-asym"])
def test_lost_zero_points_are_not_taken_for_symmetry(tmp_path, name):
    config = {"config_groups": {"all": {"weights": {"symmetric": False}}}}
    module(tmp_path / "whole", name, config=config)
    with pytest.raises(ModelError, match="lacks the zero points"):
        module(tmp_path / "damaged", name, config=config, weight_zero_point=None)


@pytest.mark.parametrize("config", [{"sym": True}, {"sym": True, "dynamic": {"-:.*attn.*": {}}}])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "stored"), [(4, 7), (4, 8), (8, 127), (8, 128)])
def test_symmetric_gptq_counts_from_the_middle_in_any_version(
    tmp_path, config, version, bits, stored
):
    codes, scales, zeros, expected = integers(matrix(8, 256), bits, 128, torch.float16, True)
    parts = {"qweight": words(codes.T, bits, 0), "scales": scales.T.contiguous()}
    parts["qzeros"] = words(torch.full_like(zeros.T, stored), bits)
    folder_of(tmp_path, parts, gptq(bits, 128, version).config | config)
    np.testing.assert_array_equal(opened(tmp_path).tensors["m.weight"].floats(), expected)


def test_zero_points_that_contradict_a_symmetric_config(tmp_path):
    with pytest.raises(ModelError, match="qzeros is not symmetric"):
        module(tmp_path, "gptq", config={"sym": True})[0].floats()


@pytest.mark.parametrize("quantizer", ["gptqmodel:0.9.9", ["gptqmodel:7.7.0"]])
@pytest.mark.parametrize(("bits", "ones"), [(4, 0x11111111), (8, 0x01010101)])
def test_gptqmodel_lets_a_zero_point_of_zero_borrow_from_the_next(tmp_path, quantizer, bits, ones):
    weights = matrix(8, 128)
    weights[2].abs_()
    parts, expected = gptq(bits, 128, "gptq_v2").write(weights)
    parts["qzeros"] -= ones
    folder_of(tmp_path, parts, gptq(bits, 128).config | {"meta": {"quantizer": quantizer}})
    np.testing.assert_array_equal(opened(tmp_path).tensors["m.weight"].floats(), expected)


@pytest.mark.parametrize("tower", ["vision_tower.encoder", "model.visual"])
def test_a_quantized_tower_that_is_never_run_need_not_fit(tmp_path, tower):
    parts, _ = FORMATS["fp8-channel"].write(matrix(8, 4304))
    tensors = {f"{tower}.fc2.{part}": tensor for part, tensor in parts.items()}
    write_weights(tmp_path, tensors | {"m.weight": torch.ones(2, 2)})
    assert list(opened(tmp_path).tensors) == ["m.weight"]


def modelopt(*algorithms):
    layers = {each: {"quant_algo": each} for each in algorithms}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


GPTQ, AWQ, W4A16 = (FORMATS[name].config for name in ("gptq", "awq", "w4a16"))


@pytest.mark.parametrize(
    "settings",
    [
        modelopt("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PB_WO"),
        W4A16 | {"sparsity_config": {}, "transform_config": {}},
        compressed("pack-quantized", actorder="weight"),
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {}},
        {"quant_method": "fp8", "fmt": "float8_e4m3fn"},
        GPTQ | {"desc_act": True, "group_size": -1},
        GPTQ | {"desc_act": True, "static_groups": True},
    ],
)
def test_the_family_does_not_see_a_quantization_that_is_read_for_it(tmp_path, settings):
    folder_of(tmp_path, {"weight": torch.ones(2, 2)}, settings)
    edit_json(tmp_path / "config.json", text_config={"quantization_config": settings})
    assert opened(tmp_path).config == {"model_type": "llama", "text_config": {}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt as 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt"}, "ModelOpt as 'unnamed'"),
        (modelopt("NVFP4", "W4A8_AWQ"), "ModelOpt as 'W4A8_AWQ'"),
        (W4A16 | {"format": "marlin-24"}, "compressed-tensors as 'marlin-24'"),
        (W4A16 | {"config_groups": {"a": {}, "b": {"format": "lut-b"}}}, "'lut-b'"),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("pack-quantized", num_bits=3), "num_bits 3"),
        (compressed("pack-quantized", actorder="group"), "act-order"),
        (compressed("pack-quantized", group_size=16), "a multiple of 32"),
        (GPTQ | {"desc_act": True}, "GPTQ with act-order"),
        (GPTQ | {"bits": 3}, "GPTQ with bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"format": "gptq_v2"}, "disagree"),
        (AWQ | {"version": "gemv"}, "AWQ with version 'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"groups of \[128\]"),
    ],
)
def test_other_variants_are_refused_from_the_config_alone(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)


def test_no_damage_to_a_config_or_a_shape_is_a_crash(tmp_path):
    chance, values = random.Random(0), [None, True, -1, 0, 3, 4.0, 2**70, "x", [], [[1]], {"a": {}}]

    def damaged(value):
        if chance.random() < 0.08:
            return chance.choice(values)
        return {k: damaged(v) for k, v in value.items()} if isinstance(value, dict) else value

    for write, config in [*FORMATS.values()] * 6:
        parts, _ = write(matrix(8, 128))
        name = chance.choice(sorted(parts))
        shape = [chance.choice([0, 1, 2, 8, 16]) for _ in range(chance.randrange(5))]
        if chance.random() < 0.5:
            parts[name] = torch.ones(shape).to(parts[name].dtype)
        try:
            for tensor in opened(folder_of(tmp_path, parts, damaged(config))).tensors.values():
                assert tensor.floats().shape == tensor.shape
        except ModelError:
            pass


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"), intermediate_size=256)


def is_projection(module):
    return module.endswith("_proj") and "k_" not in module


@pytest.mark.parametrize("name", ["fp8-block", "w4a16-32-bf16", "w8a16-asym", "awq"])
@pytest.mark.parametrize("backend", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)])
def test_a_model_runs_as_transformers_runs_its_floats(tmp_path, source, name, backend):
    folder, floats, tokens = tmp_path / "quantized", tmp_path / "floats", random_tokens(20)
    write_quantized(source, folder, FORMATS[name], is_projection, floats)
    expected = oracle_logits(floats, tokens)
    assert relative_error(oracle_logits(source, tokens), expected) > 1e-3
    with loaded(folder, **backend | {"quantization": "none", "dtype": "float32"}) as model:
        logits = run_in_chunks(model.runner, tokens)
        assert relative_error(logits, expected) < 1e-4
        np.testing.assert_array_equal(run_in_chunks(model.runner, tokens, chunk=3), logits)


@pytest.mark.parametrize("name", ["fp8-block", "awq"])
@pytest.mark.parametrize(
    ("family", "shape"), [("phi3", {}), ("mixtral", EXPERTS | {"intermediate_size": 128})]
)
def test_fused_matrices_and_experts_keep_their_types_by_default(tmp_path, name, family, shape):
    folder, floats, tokens = tmp_path / "quantized", tmp_path / "floats", random_tokens(20)
    source = write_folder(tmp_path / "source", family=family, **{"intermediate_size": 256} | shape)
    write_quantized(source, folder, FORMATS[name], re.compile(r"(_proj|\.w\d)$").search, floats)
    with loaded(folder) as model:
        logits = run_in_chunks(model.runner, tokens)
        np.testing.assert_array_equal(run_in_chunks(model.runner, tokens, chunk=1), logits)
    errors = abs(logits - oracle_logits(floats, tokens)).max(axis=1) / abs(logits).max()
    assert np.median(errors) < 0.03  # Rounded activations can send a token to another expert.
    changes = resolve_target(Config(model=str(folder)))[0].plan.weights.conversions()
    kept = {running for stored, running in changes if stored not in FLOAT_TYPES}
    assert kept == {WeightType.FP8_G128 if name == "fp8-block" else WeightType.INT4_G128}


@pytest.mark.parametrize("module", ["mlp.down_proj", "self_attn.kv_b_proj"])
def test_a_bias_that_the_model_lacks_must_be_zeros(tmp_path, module):
    source, module = CASES["deepseek_v3"].write(tmp_path / "source"), f"model.layers.0.{module}"
    folder = write_quantized(source, tmp_path / "quantized", FORMATS["gptq"], module.__eq__)
    tensors, name = load_file(folder / "model.safetensors"), f"{module}.bias"
    size = tensors[f"{module}.scales"].shape[1]
    save_file(tensors | {name: torch.zeros(size)}, folder / "zeros")
    save_file(tensors | {name: torch.ones(size)}, folder / "ones")
    (folder / "zeros").replace(folder / "model.safetensors")
    build_model(opened(folder))
    (folder / "ones").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name}, for which its config has no place"):
        build_model(opened(folder))
