"""The configs and quantized folders of Mistral 3, Qwen3-VL, GLM-4, Qwen3-Next and Gemma 2."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from outrider import ModelError
from outrider.models.registry import build_model, parse_config
from outrider.models.row_order import joined
from tests.support.modern.cases import MODERN_CASES
from tests.support.weight_files import opened
from tests.weights.quantized_files import FORMATS, write_quantized

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
# As Ministral 3 publishes it.
YARN = {
    "factor": 16.0,
    "llama_4_scaling_beta": 0.1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16384,
    "rope_theta": 1000000.0,
    "rope_type": "yarn",
    "type": "yarn",
}


def mistral3(**text):
    return {"model_type": "mistral3", "text_config": SIZES | text}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_ministral_has_other_defaults_than_mistral(key):
    config = parse_config("model", mistral3(model_type="ministral3", **{key: YARN}))
    attention = config.layers[0].attention
    assert (attention.window, attention.scaled_by_position) == (None, True)
    assert (config.max_positions, config.final_norm.epsilon) == (262144, 1e-5)
    assert attention.rope.for_ops.amplitude == 1


def test_an_mscale_all_dim_of_zero_leaves_yarn_its_usual_amplitude():
    """As Devstral 2 and Mistral Medium 3.5 publish it."""
    yarn = YARN | {"factor": 64.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
    config = parse_config("model", mistral3(model_type="ministral3", rope_parameters=yarn))
    assert config.layers[0].attention.rope.for_ops.amplitude == pytest.approx(1.415888)


def test_gemma_2_as_it_is_published_has_one_rope_and_a_window_in_every_other_layer():
    config = parse_config("model", SIZES | {"model_type": "gemma2", "rope_theta": 2e4})
    attentions = [layer.attention for layer in config.layers]
    assert [each.window for each in attentions] == [4096, None, 4096, None]
    assert {(each.rope.theta, each.softcap) for each in attentions} == {(2e4, 50)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (mistral3(model_type="qwen3"), "model_type is 'qwen3'"),
        (mistral3(model_type="ministral3"), "ministral3 needs rope_parameters"),
        (mistral3(rope_parameters=YARN | {"llama_4_scaling_beta": -1}), "scaling_beta is -1"),
        (SIZES | {"model_type": "gemma2", "rope_parameters": "yarn"}, "rope_parameters"),
        (SIZES | {"model_type": "gemma2", "attn_logit_softcapping": 0}, "softcapping is 0"),
        (SIZES | {"model_type": "glm4", "mrope_section": [8, 12, 12]}, "mrope_section"),
    ],
)
def test_a_config_that_cannot_run_is_refused(config, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", config)


def test_qwen3_next_may_have_dense_layers_and_unnormalized_routing():
    fields = {"model_type": "qwen3_next", "moe_intermediate_size": 64, "norm_topk_prob": False}
    config = parse_config("model", SIZES | fields | {"mlp_only_layers": [1]})
    assert [layer.ffn.inner_size for layer in config.layers] == [64, 8192, 64, 64]
    assert not config.layers[0].ffn.routing.normalized


@pytest.mark.parametrize(("name", "stored_as"), [("glm4", "awq"), ("qwen3_next", "fp8-block")])
def test_quantized_rows_are_reordered_without_rounding(name, stored_as, tmp_path):
    def is_reordered(module):
        return module.endswith(("q_proj", "k_proj", "in_proj_qkvz", "in_proj_ba"))

    source, floats = MODERN_CASES[name].write(tmp_path / "source"), tmp_path / "floats"
    folder = write_quantized(source, tmp_path / "model", FORMATS[stored_as], is_reordered, floats)
    actual, expected = (build_model(opened(each)).tensors for each in (folder, floats))
    assert len({tensor.type for tensor in actual.values()}) > 1
    for weight, tensor in expected.items():
        np.testing.assert_array_equal(actual[weight].floats(), tensor.floats())


@pytest.mark.parametrize("name", ["glm4", "mistral3"])
def test_a_gguf_file_that_fuses_queries_keys_and_values_has_the_same_weights(name, tmp_path):
    """As llama.cpp's converter writes it with --fuse-qkv."""
    case = MODERN_CASES[name]
    apart = opened(
        case.write_gguf(tmp_path / "model.gguf", case.write(tmp_path), lambda _: Type.F32)
    )
    tensors = dict(apart.tensors)
    for queries in [each for each in tensors if ".attn_q." in each]:
        parts = [tensors.pop(queries.replace("_q.", f"_{letter}.")) for letter in "qkv"]
        fused = queries.replace("_q.", "_qkv.")
        tensors[fused] = replace(joined(parts), name=fused)
    actual = build_model(replace(apart, tensors=tensors)).tensors
    for weight, tensor in build_model(apart).tensors.items():
        np.testing.assert_array_equal(actual[weight].floats(), tensor.floats())
