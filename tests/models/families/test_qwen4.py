"""Qwen3.8-Flash-Next and Qwen4 against transformers, and what they refuse."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from outrider import ModelError
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.models.decoder import Decoder
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model, parse_config
from outrider.models.row_order import joined, reordered
from outrider.models.specs import Matrix
from outrider.weights.tensor import computed
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json
from tests.support.modern.qwen4 import CASES, IN_ODD_SIZES
from tests.support.modern.qwen_hybrid import replace_tensors
from tests.support.modern.running import TOKENS, extended_in_chunks
from tests.support.running import TORCH, loaded
from tests.support.weight_files import opened

NGRAMS = "model.language_model.layers.1.ple.ple_embedding"
# The text's part of the published config, without its n-grams and what repeats the defaults.
PUBLISHED = {
    "hidden_size": 2560,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 128,
    "indexer_n_heads": 4,
    "linear_num_value_heads": 48,
    "model_type": "qwen4_exp_text",
    "moe_intermediate_size": 640,
    "num_attention_heads": 24,
    "num_hidden_layers": 48,
    "shared_expert_intermediate_size": 640,
    "vocab_size": 248320,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return CASES["qwen4_exp"].write(tmp_path_factory.mktemp("qwen4"))


def reference_logits(checkpoint):
    model = build_model(checkpoint)
    whole = Segment(TOKENS, 0, range(5), len(TOKENS), window_pages=range(5))
    return ReferenceRunner(model.decoder, model.tensors).all_logits([whole])


def integers(*values):
    data = np.array(values, "<i8").tobytes()
    return {"read": lambda offset, count: data[offset : offset + count]}


@pytest.mark.parametrize(
    "settings", [{"quantization": "none"}, pytest.param(TORCH, marks=pytest.mark.torch_backend)]
)
def test_odd_sizes_and_two_ngram_tables_match_transformers(settings, tmp_path):
    tokens = [*TOKENS[:30], 5, *TOKENS[31:]]  # Only its first EOS token parts n-grams.
    expected = IN_ODD_SIZES.oracle(IN_ODD_SIZES.write(tmp_path), tokens)
    with loaded(tmp_path, speculation="off", **settings) as model:
        logits = extended_in_chunks(model.worker, tokens, chunk=9)
    np.testing.assert_allclose(logits, expected[:, : logits.shape[1]], atol=2e-4)


def test_an_fp8_table_has_one_scale_and_is_not_rounded_again(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    codes = {n: (t * 512).to(torch.float8_e4m3fn) for n, t in tensors.items() if ".shard_" in n}
    floats, fp8 = (shutil.copytree(folder, tmp_path / name) for name in ("floats", "fp8"))
    replace_tensors(floats, tensors | {name: each.float() / 512 for name, each in codes.items()})
    scale = {f"{NGRAMS}.ngram_embedding.weight_scale": torch.tensor([1 / 512])}
    replace_tensors(fp8, tensors | codes | scale)
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "fp8"})
    table = build_model(opened(fp8)).tensors["blk.1.ple_embd.weight"]
    assert table.row_bytes < 2 * table.shape[1]
    np.testing.assert_array_equal(reference_logits(opened(fp8)), reference_logits(opened(floats)))


def test_the_indexer_changes_nothing_until_it_must_drop_a_pool(folder):
    checkpoint = opened(folder)
    config = json.loads(json.dumps(checkpoint.config))
    config["text_config"]["indexer_budget"] = 128
    dense = reference_logits(replace(checkpoint, config=config))
    differs = (reference_logits(checkpoint) != dense).any(axis=1)
    assert differs.tolist() == [False] * 15 + [True] * 55  # The fourth pool ends at position 15.


def test_building_the_model_reads_nothing_of_its_ngram_table(folder):
    checkpoint, reads = opened(folder), []

    def watched(tensor):
        return replace(tensor, read=lambda *span: reads.append(span) or tensor.read(*span))

    shards = {n: watched(each) for n, each in checkpoint.tensors.items() if ".shard_" in n}
    model = build_model(replace(checkpoint, tensors=checkpoint.tensors | shards))
    assert (len(shards), reads) == (12, [])
    model.tensors["blk.1.ple_embd.weight"].rows(50, 52)
    assert [count for _, count in reads] == [2 * 32 * 4]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.data())
def test_joined_and_reordered_rows_can_be_read_from_any_byte(heights, data):
    rows = np.arange(sum(heights) * 3, dtype=np.float32).reshape(-1, 3)
    parts = np.split(rows, np.cumsum(heights[:-1], dtype=int))
    order = np.array(data.draw(st.permutations(range(len(rows)))))
    offset = data.draw(st.integers(0, rows.nbytes - 1))
    count = data.draw(st.integers(1, rows.nbytes - offset))
    view = reordered(joined([computed("part", each.shape, each.view) for each in parts]), order)
    assert view.read(offset, count) == rows[order].tobytes()[offset : offset + count]


def test_the_published_config_has_the_published_size():
    config = parse_config("model", {"model_type": "qwen4_exp", "text_config": PUBLISHED})
    matrices = [m for m in Inventory(Decoder(config)).weights().values() if isinstance(m, Matrix)]
    assert sum(m.outputs * m.inputs * (m.experts or 1) for m in matrices) // 10**9 == 125


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio is 3"),
        ({"indexer_budget": 2050}, "indexer_budget must be a multiple"),
        ({"indexer_budget": None}, "indexer_budget is None"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"indexer_head_dim": 32}, "at least RoPE's 64 features"),
        ({"hc_count": 1}, "hc_count is 1"),
        ({"output_gate_type": "relu"}, "output_gate_type is 'relu'"),
        ({"ple_layer_ids": [49], "eos_token_id": 2}, "a layer past all 48"),
        ({"ple_layer_ids": [2]}, "need an eos_token_id"),
        ({"ple_layer_ids": [2], "eos_token_id": [248320]}, "need an eos_token_id"),
    ],
)
def test_a_config_that_it_cannot_run_is_refused(fields, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", PUBLISHED | fields)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("layer_multipliers", None, "lacks the tensor .*layer_multipliers"),
        ("layer_multipliers", {"type": WeightType.BF16}, "must hold I64, not BF16"),
        ("layer_multipliers", integers(3, 2**55, 5), "hashes of layer 1 do not fit"),
        ("layer_multipliers", integers(3, -1, 5), "hashes of layer 1 do not fit"),
        ("ngram_heads_vocab_sizes", integers(101, 0, 107, 109), "hashes of layer 1 do not fit"),
        ("ngram_heads_offsets", integers(0, 101, 204, 404), "its table of 512 rows"),
        ("ngram_heads_offsets", integers(-1, 101, 204, 311), "its table of 512 rows"),
        ("ngram_heads_offsets", {"shape": (3,)}, r"calls for \[4\]"),
        ("ngram_embedding.shard_3.weight", None, r"lacks the tensor .*shard_3\.weight"),
        ("ngram_embedding.shard_3.weight", {"type": WeightType.F16}, "differs in type"),
        ("ngram_embedding.shard_3.weight", {"shape": (43, 16)}, r"has shape \[43, 16\]"),
    ],
)
def test_ngram_tensors_that_do_not_fit_are_named(folder, name, change, message):
    checkpoint = opened(folder)
    tensors = dict(checkpoint.tensors)
    tensor = tensors.pop(f"{NGRAMS}.{name}")
    tensors |= {tensor.name: replace(tensor, **change)} if change else {}
    with pytest.raises(ModelError, match=message):
        build_model(replace(checkpoint, tensors=tensors))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ple.layers", [1, 2], "just one layer"),
        ("ple.layers", [], r"tensor blk\.1\.ple_"),
        ("ple.head_offsets", [0], "do not fit"),
        ("attention.compress_ratios", [4, 0, 8], r"indexer_compress_ratio is \[4, 0, 8\]"),
        ("attention.compress_ratios", [0, 0, 0], r"indexer_compress_ratio is \[0, 0, 0\]"),
    ],
)
def test_gguf_keys_that_do_not_fit_are_named(folder, tmp_path, key, value, message):
    checkpoint = opened(CASES["qwen4_exp"].write_gguf(tmp_path / "model.gguf", folder))
    metadata = checkpoint.gguf_metadata | {f"qwen4exp.{key}": value}
    with pytest.raises(ModelError, match=message):
        build_model(replace(checkpoint, gguf_metadata=metadata))
