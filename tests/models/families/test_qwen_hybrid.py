"""Qwen3.5 against transformers, and what it refuses."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from outrider import ModelError
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.heads.fit import HeadTarget
from outrider.models.heads.mtp_layers import build_mtp, has_mtp
from outrider.models.registry import build_model, parse_config
from outrider.weights.locate import open_checkpoint
from outrider.weights.types import WeightType
from tests.support.checkpoints import VOCAB_SIZE, edit_json
from tests.support.heads import mtp
from tests.support.modern.qwen_hybrid import CASES, FUSED, replace_tensors, write_gguf
from tests.support.running import random_tokens, reference_runner, run_in_chunks

TOKENS = random_tokens(70)
# The text's part of Qwen3.5-35B-A3B's config.
PUBLISHED = {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_size": 2048,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "model_type": "qwen3_5_moe_text",
    "moe_intermediate_size": 512,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 16,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda case: CASES[case].write(tmp_path_factory.mktemp("qwen")))


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return mtp.write_qwen(tmp_path_factory.mktemp("mtp"), None, case="qwen3.5 moe").path


def opened(path):
    return open_checkpoint(str(path), parse_config)


def mtp_of(checkpoint):
    return build_mtp(checkpoint, HeadTarget("target", build_model(checkpoint).decoder, VOCAB_SIZE))


def without(checkpoint, ending):
    kept = {name: each for name, each in checkpoint.tensors.items() if not name.endswith(ending)}
    return replace(checkpoint, tensors=kept)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_from_a_folder_and_from_gguf(folder_of, name, tmp_path):
    case, folder = CASES[name], folder_of(name)
    expected = case.oracle(folder, TOKENS)
    for path in (
        folder,
        case.write_gguf(tmp_path / "model.gguf", folder, lambda _: WeightType.F32),
    ):
        logits = run_in_chunks(reference_runner(path), TOKENS)
        np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_gains_and_decays_are_not_rounded_to_the_stored_type(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3.5, text only"), tmp_path / "model")
    stored = {n: t.to(torch.bfloat16) for n, t in load_file(folder / "model.safetensors").items()}
    replace_tensors(folder, stored)
    tensors = build_model(opened(folder)).tensors
    gains = stored["model.norm.weight"].float() + 1
    decays = -stored["model.layers.1.linear_attn.A_log"].float().exp()
    np.testing.assert_array_equal(tensors["output_norm.weight"].floats(), gains)
    np.testing.assert_allclose(tensors["blk.1.ssm_a.weight"].floats(), decays, rtol=1e-6)


def test_quantized_queries_and_gates_are_parted_wherever_a_read_begins(folder_of, tmp_path):
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", folder_of("qwen3.5")))
    fused = checkpoint.tensors["blk.3.attn_q.weight"].rows(0, 512).reshape(4, 2, 64, -1)
    for half, module in enumerate(("attn_q", "attn_gate")):
        tensor = build_model(checkpoint).tensors[f"blk.3.{module}.weight"]
        assert tensor.type == WeightType.Q8_0
        expected = fused[:, half].reshape(256, -1)[50:200]
        np.testing.assert_array_equal(tensor.rows(50, 200), expected)


def test_fused_gguf_tensors_give_the_same_weights(with_mtp, tmp_path):
    apart = opened(write_gguf(tmp_path / "apart.gguf", with_mtp))
    fused = opened(write_gguf(tmp_path / "fused.gguf", with_mtp, fused=FUSED))
    assert len(apart.tensors) - len(fused.tensors) == 6
    for build in (build_model, mtp_of):
        tensors = build(fused).tensors
        for name, expected in build(apart).tensors.items():
            np.testing.assert_array_equal(tensors[name].floats(), expected.floats())


def test_a_published_config():
    config = parse_config("model", {"model_type": "qwen3_5_moe", "text_config": PUBLISHED})
    full = [layer for layer in config.layers if not isinstance(layer.attention, GatedDeltaNet)]
    assert [layer.number for layer in full] == list(range(3, 40, 4))
    rope, moe = full[0].attention.rope, full[0].ffn
    assert (rope.size, rope.theta, config.max_positions) == (64, 1e7, 262144)
    assert (moe.routing.experts, moe.inner_size) == (256, 512)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ({"layer_types": ["full_attention"]}, "names 1 layers, and there are 40"),
        ({"layer_types": ["sliding_attention"] * 40}, "layer_types.0"),
        ({"full_attention_interval": 0}, "full_attention_interval"),
        ({"linear_key_head_dim": 2**20}, "linear_key_head_dim"),
        ({"attention_bias": True}, "attention_bias"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_an_unusable_config_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", PUBLISHED | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_conv_kernel_dim": 4}, r"conv1d.weight has shape \[160, 1, 3\].* of 4 floats"),
        ({"num_attention_heads": 2}, r"has shape .* but the config calls for"),
        ({"layer_types": ["linear_attention"] * 3}, "self_attn.* has no place"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(folder_of, tmp_path, changes, message):
    folder = shutil.copytree(folder_of("qwen3.5, text only"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        build_model(opened(folder))


def test_a_gguf_file_is_told_what_it_lacks_in_its_own_names(folder_of, tmp_path):
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", folder_of("qwen3.5")))
    with pytest.raises(ModelError, match=r"lacks the tensor blk\.0\.attn_qkv\.weight"):
        build_model(without(checkpoint, "attn_qkv.weight"))


def test_the_tensors_say_whether_there_is_an_mtp_layer(folder_of, with_mtp, tmp_path):
    bare = folder_of("qwen3.5 moe")
    assert json.loads((bare / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"]
    for folder, expected in ((bare, False), (with_mtp, True)):
        assert has_mtp(opened(folder)) == expected
        assert has_mtp(opened(write_gguf(tmp_path / f"{expected}.gguf", folder))) == expected
    with pytest.raises(ModelError, match="has no MTP layer"):
        mtp_of(opened(bare))


def test_an_incomplete_mtp_layer_is_refused(with_mtp):
    assert mtp_of(opened(with_mtp)).kind == "MTP"
    with pytest.raises(ModelError, match=r"lacks the tensor mtp\.fc"):
        mtp_of(without(opened(with_mtp), "mtp.fc.weight"))
