"""GLM-5.3-Flash against transformers on the reference back end, and what it refuses."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from outrider import ModelError
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.backends.trial_models import random_tensor
from outrider.backends.weight_tally import FusedMatrix, WeightTally
from outrider.models.decoder import Decoder
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model, parse_config
from outrider.models.specs import DeltaRule, Indexer, LatentAttention, Matrix
from outrider.weights.locate import open_checkpoint
from outrider.weights.types import WeightType
from tests.support.modern.glm5_next import CASES
from tests.support.running import random_tokens

TOKENS = random_tokens(70)
LAYERS = "model.language_model.layers"
# The text's part of the published config, without the lists that repeat the defaults.
PUBLISHED = {
    "head_dim": 0,
    "hidden_size": 4096,
    "index_kpool": 4,
    "index_topk": 2048,
    "intermediate_size": 12288,
    "kv_lora_rank": 512,
    "linear_attn_config": {
        "gate_lower_bound": -5.0,
        "head_dim": 128,
        "num_heads": 64,
        "short_conv_kernel_size": 4,
    },
    "model_type": "glm5_next_text",
    "num_attention_heads": 64,
    "num_hidden_layers": 45,
    "vocab_size": 154880,
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda case: CASES[case].write(tmp_path_factory.mktemp("glm")))


@pytest.fixture
def checkpoint(folder_of):
    return open_checkpoint(str(folder_of("glm5_next")), parse_config)


def reference_logits(checkpoint):
    model = build_model(checkpoint)
    whole = Segment(TOKENS, 0, range(5), len(TOKENS), window_pages=range(5))
    return ReferenceRunner(model.decoder, model.tensors).all_logits([whole])


def test_a_checkpoint_in_bfloat16_is_rearranged_without_rounding(tmp_path):
    folder = CASES["glm5_next"].write(tmp_path, torch.bfloat16)
    logits = reference_logits(open_checkpoint(str(folder), parse_config))
    np.testing.assert_allclose(logits, CASES["glm5_next"].oracle(folder, TOKENS), atol=2e-4)


def test_quantized_projections_are_rearranged_without_rounding(checkpoint):
    endings = tuple(f"{name}_proj.weight" for name in (".q", ".k", ".v", "kv_b"))
    blocks = {
        name: random_tensor(name, tensor.shape, WeightType.Q4_0)
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(endings)
    }
    floats = {name: tensor.mapped(np.asarray) for name, tensor in blocks.items()}
    actual, expected = (
        reference_logits(replace(checkpoint, tensors=checkpoint.tensors | each))
        for each in (blocks, floats)
    )
    assert len(blocks) == 8
    np.testing.assert_array_equal(actual, expected)


def test_the_indexer_changes_nothing_until_it_must_drop_a_pool(checkpoint):
    config = json.loads(json.dumps(checkpoint.config))
    config["text_config"]["index_topk"] = 128
    dense = reference_logits(replace(checkpoint, config=config))
    differs = (reference_logits(checkpoint) != dense).any(axis=1)
    assert differs.tolist() == [False] * 19 + [True] * 51  # The fifth pool ends at position 19.


def test_a_row_reads_every_heads_matrix_and_only_its_own_experts(checkpoint):
    model = build_model(checkpoint)
    inventory = Inventory(model.decoder)
    fused = {group: [FusedMatrix(group, WeightType.F32)] for group in inventory.all_groups}
    tally = WeightTally(inventory, model.tensors, fused, "target")
    matrices, chosen = (
        [each for group in set(inventory.groups) for each in group],
        tally.routing.chosen,
    )
    copies = [chosen if "_exps" in each.name else each.experts or 1 for each in matrices]
    sizes = [each.outputs * each.inputs for each in matrices]
    assert tally.one_row.products == np.dot(copies, sizes)


def test_the_published_config_has_the_published_size():
    config = parse_config("model", {"model_type": "glm5_next", "text_config": PUBLISHED})
    inventory = Inventory(Decoder(config))
    kinds = [type(state) for state in inventory.state]
    assert list(map(kinds.count, (DeltaRule, Indexer, LatentAttention))) == [34, 11, 11]
    matrices = [each for each in inventory.weights().values() if isinstance(each, Matrix)]
    weights = sum(m.outputs * m.inputs * (m.experts or 1) for m in matrices)
    assert round(weights / 1e9) == 313  # Its MTP layer and vision tower make it 321 billion.


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim is 64"),
        ({"index_topk_freq": 4}, "layer 3 has no indexer, and follows no layer that has one"),
        ({"index_kpool": 3}, "index_kpool is 3"),
        ({"index_topk": 2050}, "index_topk must be a multiple of index_kpool"),
        ({"index_kpool_always_select_tail": False}, "select_tail is False"),
        ({"linear_attn_config": {"gate_lower_bound": None}}, "gate_lower_bound is None"),
        ({"layer_types": ["linear_attention"]}, "layer_types must have an entry for each"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types must have an entry for each"),
    ],
)
def test_a_config_that_it_cannot_run_is_refused(fields, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", PUBLISHED | fields)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("0.self_attn.k_proj.weight", None, r"lacks the tensor .*0\.self_attn\.k_proj"),
        ("0.self_attn.v_proj.weight", {"type": WeightType.F16}, "v_proj.weight differs in type"),
        ("2.self_attn.k_conv1d.weight", {"shape": (128, 1, 3)}, r"has shape \[128, 1, 3\]"),
        ("1.self_attn.kv_b_proj.weight", {"shape": (64, 320)}, r"calls for \[320, 64\]"),
        ("1.hc_ffn_base", None, r"lacks the tensor layers\.1\.hc_ffn_base"),
    ],
)
def test_tensors_that_do_not_fit_are_named(checkpoint, name, change, message):
    tensors = dict(checkpoint.tensors)
    tensor = tensors.pop(f"{LAYERS}.{name}")
    tensors |= {tensor.name: replace(tensor, **change)} if change else {}
    with pytest.raises(ModelError, match=message):
        build_model(replace(checkpoint, tensors=tensors))
