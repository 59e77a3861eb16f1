"""Gemma 3 and 4 against transformers, on the reference back end."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from outrider import ModelError
from outrider.models.families.gemma3 import Gemma3
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model, parse_config
from outrider.weights.locate import open_checkpoint
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json
from tests.support.modern.gemma import CASES, FULL, GEMMA_4, SLIDING
from tests.support.running import random_tokens, reference_runner, run_in_chunks

TOKENS = random_tokens(70)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda case: CASES[case].write(tmp_path_factory.mktemp("gemma")))


def model_in(path):
    return build_model(open_checkpoint(str(path), parse_config))


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_from_a_folder_and_from_gguf(folder_of, name, tmp_path):
    case, folder = CASES[name], folder_of(name)
    expected = case.oracle(folder, TOKENS)
    for path in folder, case.write_gguf(tmp_path / "m.gguf", folder, lambda name: WeightType.F32):
        actual = run_in_chunks(reference_runner(path), TOKENS, chunk=23)
        np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_what_only_a_config_can_say_is_heeded(tmp_path):
    ropes = {SLIDING: {"rope_type": "default", "rope_theta": 300.0}, FULL: {"rope_theta": 9e3}}
    ropes[FULL] |= {"rope_type": "linear", "factor": 2.0}
    case, unusual = CASES["gemma3_text"], {"attention_bias": True, "tie_word_embeddings": False}
    case.write(
        tmp_path,
        query_pre_attn_scalar=20,
        final_logit_softcapping=2.0,
        rope_parameters=ropes,
        **unusual,
    )
    actual = run_in_chunks(reference_runner(tmp_path), TOKENS[:25])
    np.testing.assert_allclose(actual, case.oracle(tmp_path, TOKENS[:25]), atol=2e-4)


def test_layers_that_share_keep_nothing_and_windowed_ones_only_what_is_recent(folder_of):
    state = Inventory(model_in(folder_of("gemma4 with shared layers")).decoder).state
    kept = [(each.layer, each.head_size, each.windowed) for each in state]
    assert kept == [(0, 32, True), (1, 32, True), (2, 64, False), (3, 32, True)]


def test_a_multimodal_config_leaves_out_gemma_3s_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = parse_config("4b", {"model_type": "gemma3", "text_config": text})
    attentions = [layer.attention for layer in config.layers]
    assert config.vocab_size == 262208
    assert {(each.heads, each.kv_heads, each.head_size) for each in attentions} == {(8, 4, 256)}
    assert [n for n, each in enumerate(attentions) if not each.window] == [5, 11, 17, 23, 29]
    ropes = [attentions[number].rope for number in (4, 5)]
    assert [(rope.theta, rope.scaling.factor) for rope in ropes] == [(1e4, None), (1e6, 8.0)]


@pytest.mark.parametrize(("layers", "scalar"), [(62, 168), (48, 128)])
def test_in_gguf_only_the_27b_model_scales_attention_by_its_width(layers, scalar):
    metadata = {"block_count": layers, "embedding_length": 5376}
    metadata |= {"attention.head_count": 32, "attention.key_length": 128}
    assert Gemma3.gguf_fields(metadata, None)["query_pre_attn_scalar"] == scalar


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"layer_types": [FULL]}, "layer_types lists 1 of 3 layers"),
        ("gemma4_text", {"num_key_value_heads": [2, 2]}, "num_key_value_heads lists 2 of 3"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "leaves layer 2 no earlier one"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "leaves layer 0 no earlier one"),
        ("gemma4_text", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma4_text", {"global_head_dim": 33}, "33 features"),
        ("gemma4_text", {"per_layer_config": {"2": {"num_key_value_heads": 3}}}, "a multiple"),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, "2.sliding_window"),
        (
            "gemma4_text",
            {
                "layer_types": [FULL] * 3,
                "num_kv_shared_layers": 1,
                "num_key_value_heads": [2, 2, 1],
            },
            "layer 2 shares the keys and values of layer 1, whose heads differ",
        ),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(family, fields, reason):
    with pytest.raises(ModelError, match=reason):
        parse_config("m", GEMMA_4 | {"model_type": family} | fields)


def test_only_layers_that_share_may_hold_idle_projections(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("gemma4 with shared layers"), tmp_path / "m")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"attention_k_eq_v": True})
    with pytest.raises(ModelError, match=r"layers\.2\.self_attn\.v_proj.*has no place"):
        model_in(folder)
