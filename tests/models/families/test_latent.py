"""The families with MLA against transformers on the reference back end, and what they refuse."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from outrider import ModelError
from outrider.api.config import Config
from outrider.backends.cpu.backend import CpuPlatform
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.backends.trial_models import random_tensor
from outrider.models.adapters import fit_adapter
from outrider.models.decoder import Decoder
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model, parse_config
from outrider.models.specs import Indexer, LatentAttention, Matrix
from outrider.weights.adapters.locate import open_adapter
from outrider.weights.locate import open_checkpoint
from outrider.weights.types import WeightType
from tests.support.adapters import peft_logits, write_adapter
from tests.support.modern.latent import CASES, FULL, SHARED
from tests.support.running import random_tokens, relative_error
from tests.weights.quantized_files import FORMATS, write_quantized

QUANTIZED = re.compile(r"(_proj|_mqa|wq_b|wk)(?<!weights_proj)(?<!o_proj)$")
TOKENS = random_tokens(50)
# The published configs, without the fields that repeat a default.
V3 = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
V3 |= {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128}
GLM_5 = {"vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288}
GLM_5 |= {"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "num_attention_heads": 64}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda case: CASES[case].write(tmp_path_factory.mktemp("latent")))


@pytest.fixture
def gguf_of(folder_of, tmp_path):
    def write(case, type_of=lambda name: Type.F32, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return opened(CASES[case].write_gguf(path, folder_of(case), type_of, **options))

    return write


def opened(path):
    return open_checkpoint(str(path), parse_config)


def reference_logits(checkpoint, adapter=None):
    model = build_model(checkpoint)
    runner = ReferenceRunner(model.decoder, model.tensors)
    if adapter:
        runner.add_adapter(fit_adapter(open_adapter(adapter), checkpoint, model.decoder).read())
    adapters = ((0, 1.0),) if adapter else ()
    whole = Segment(TOKENS, 0, range(5), len(TOKENS), window_pages=range(5), adapters=adapters)
    return runner.all_logits([whole])


def with_fields(checkpoint, **fields):
    return replace(checkpoint, config=checkpoint.config | fields)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_an_old_gguf_file_match_transformers(folder_of, gguf_of, name):
    expected = CASES[name].oracle(folder_of(name), TOKENS)
    assert_close(reference_logits(opened(folder_of(name))), expected)
    assert_close(reference_logits(gguf_of(name, old=True)), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False},
        {"rope_parameters": CASES["deepseek_v3"].fields["rope_parameters"] | {"mscale": 2.0}},
    ],
)
def test_what_only_a_folder_can_say(tmp_path, changes):
    folder = CASES["deepseek_v3"].write(tmp_path, **changes)
    assert_close(reference_logits(opened(folder)), CASES["deepseek_v3"].oracle(folder, TOKENS))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_the_indexer_changes_nothing_until_it_must_drop_a_position(folder_of, name):
    checkpoint = opened(folder_of(name))
    dense = reference_logits(with_fields(checkpoint, index_topk=128))
    differs = (reference_logits(checkpoint) != dense).any(axis=1)
    assert differs.tolist() == [False] * 12 + [True] * 38


def test_the_indexer_of_a_layer_that_shares_is_passed_over(tmp_path):
    """As early GGUF files of GLM-5.2 have it: with every indexer, and no word on which are used."""
    case = CASES["glm_moe_dsa"]
    folder = case.write(tmp_path, indexer_types=[FULL] * 4)
    keys = {"attention.indexer.types": None, "context_length": 2**20}
    file = case.write_gguf(tmp_path / "model.gguf", folder, lambda name: Type.F32, keys=keys)
    sharing = with_fields(opened(folder), indexer_types=[FULL, FULL, FULL, SHARED])
    assert_close(reference_logits(opened(file)), reference_logits(sharing))
    assert relative_error(reference_logits(opened(folder)), reference_logits(sharing)) > 0.01


@pytest.mark.parametrize(
    "fields",
    [
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_pattern": "FF" + "FSSS" * 19, "index_topk_freq": 2},
        {"indexer_types": [FULL] * 2 + [FULL, *[SHARED] * 3] * 19, "index_topk_pattern": "F" * 78},
    ],
)
def test_each_way_to_say_which_layers_have_an_indexer(fields):
    states = Inventory(Decoder(parse_config("model", GLM_5 | fields))).state
    assert [each.layer for each in states if isinstance(each, Indexer)] == [0, 1, *range(2, 78, 4)]


@pytest.mark.parametrize(("config", "billions"), [(V3, 671), (GLM_5, 744)])
def test_a_published_config_has_the_published_size_and_caches_only_latents(config, billions):
    inventory = Inventory(Decoder(parse_config("model", config)))
    matrices = [each for each in inventory.weights().values() if isinstance(each, Matrix)]
    assert round(sum(m.outputs * m.inputs * (m.experts or 1) for m in matrices) / 1e9) == billions
    latents = [each for each in inventory.state if isinstance(each, LatentAttention)]
    assert {each.latent_size + each.key_size for each in latents} == {576}
    assert not inventory.kv_caches


def test_quantized_attention_is_rearranged_and_run_without_another_rounding(folder_of):
    checkpoint = opened(folder_of("glm_moe_dsa"))
    blocks = {
        name: random_tensor(name, tensor.shape, WeightType.Q4_0)
        for name, tensor in checkpoint.tensors.items()
        if "self_attn" in name and len(tensor.shape) == 2
    }
    floats = {name: tensor.mapped(np.asarray) for name, tensor in blocks.items()}
    quantized, widened = (
        replace(checkpoint, tensors=checkpoint.tensors | each) for each in (blocks, floats)
    )
    np.testing.assert_array_equal(reference_logits(quantized), reference_logits(widened))
    for source, expected in (quantized, WeightType.F32), (widened, WeightType.Q8_0):
        model, platform = build_model(source), CpuPlatform(Config(model="model"))
        packed = platform.plan(model.decoder, source, model.tensors, "target").weights.packed
        assert {each.type for each in packed if "attn_k_b" in each.matrices[0].name} == {expected}


@pytest.mark.parametrize(
    ("name", "stored"), [("deepseek_v32", "fp8-block"), ("kimi_k25", "w4a16-32-bf16")]
)
def test_a_quantized_folder_is_its_dequantized_twin(folder_of, tmp_path, name, stored):
    """The latent's and the rotated key's rows share a block of scales, which they do not fill."""
    stored_as, twin = FORMATS[stored], tmp_path / "floats"
    folder = write_quantized(folder_of(name), tmp_path / "model", stored_as, QUANTIZED.search, twin)
    assert_close(reference_logits(opened(folder)), CASES[name].oracle(twin, TOKENS))


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("deepseek_v2, lite", ["q_proj", "kv_a_proj_with_mqa"]),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_an_adapter_follows_the_rows_that_are_moved(folder_of, gguf_of, tmp_path, name, modules):
    folder = folder_of(name)
    adapter = write_adapter(tmp_path / "adapter", folder, target_modules=modules)
    expected = peft_logits(folder, {adapter: 1}, TOKENS)
    assert relative_error(reference_logits(opened(folder)), expected) > 0.02
    for base in opened(folder), gguf_of(name):
        assert relative_error(reference_logits(base, str(adapter)), expected) < 1e-4


def test_an_adapter_of_the_absorbed_matrix_is_refused(folder_of, tmp_path):
    adapter = write_adapter(tmp_path, folder_of("deepseek_v3"), target_modules=["kv_b_proj"])
    with pytest.raises(ModelError, match=r"no linear layer .*kv_b_proj that can be adapted"):
        reference_logits(opened(folder_of("deepseek_v3")), str(adapter))


def test_kda_in_a_file_that_gives_its_values_more_bits(gguf_of):
    mixed = gguf_of("glm5_next", lambda name: Type.Q8_0 if ".attn_v." in name else Type.Q4_0)
    floats = {name: tensor.mapped(np.asarray) for name, tensor in mixed.tensors.items()}
    assert_close(reference_logits(mixed), reference_logits(replace(mixed, tensors=floats)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (V3 | {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        (V3 | {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        (V3 | {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        (V3 | {"attention_bias": True}, "attention_bias is True"),
        (V3 | {"qk_rope_head_dim": 63}, "cannot rotate 63"),
        (V3 | {"partial_rotary_factor": 0.5}, "nor a partial_rotary_factor"),
        (V3 | {"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob is True"),
        (GLM_5 | {"q_lora_rank": None}, "q_lora_rank is None"),
        (GLM_5 | {"index_head_dim": 32}, "index_head_dim must be at least"),
        (GLM_5 | {"index_topk_pattern": "S" * 78}, "layer 0 has no indexer"),
        (GLM_5 | {"index_topk_pattern": "FX"}, "index_topk_pattern.1 is 'X'"),
        (GLM_5 | {"index_topk_pattern": "FS"}, "index_topk_pattern must have an entry for each"),
        (GLM_5 | {"indexer_types": [FULL]}, "indexer_types must have an entry for each"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(config, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", config)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("deepseek_v3", {"attention.temperature_scale": 0.1}, "temperature_scale to 0.1"),
        ("deepseek_v3", {"expert_gating_func": 4}, "scoring_func is 4"),
        ("deepseek_v3", {"attention.key_length_mla": "48"}, "qk_nope_head_dim is None"),
        ("deepseek_v3", {"attention.value_length_mla": 32}, r"calls for \[4, 32, 64\]"),
        ("deepseek_v32", {"expert_gating_func": 1}, "scoring_func is 'softmax'"),
        ("deepseek_v32", {"attention.indexer.top_k": None}, "index_topk is None"),
        ("glm5_next", {"kda.gate_lower_bound": None}, "lower_bound is None"),
        ("glm5_next", {"swiglu_clamp_shexp": [7.0] * 4}, "one swiglu_clamp"),
        ("glm5_next", {"attention.head_count_kv": 1}, "layer_types must have an entry for each"),
        ("glm5_next", {"attention.indexer.kpool_select_tail": False}, "select_tail is False"),
    ],
)
def test_a_gguf_file_that_cannot_be_run_is_refused(gguf_of, name, keys, message):
    with pytest.raises(ModelError, match=message):
        build_model(gguf_of(name, keys=keys))
