"""`system_fingerprint` follows all that changes a reply, and nothing else."""

import os

import pytest
from safetensors.numpy import load_file, save_file

from outrider.weights.weight_file import WeightFile
from tests.support.checkpoints import TEMPLATE, edit_json, write_folder
from tests.support.gguf_files import write_gguf
from tests.support.running import loaded

OTHER_TEMPLATE = "Be brief.\n" + TEMPLATE


def fingerprint(model, **settings):
    with loaded(model, **{"speculation": "off"} | settings) as opened:
        return opened.fingerprint


@pytest.fixture(scope="module")
def original(target):
    return fingerprint(target)


def test_what_changes_no_reply_leaves_it_alone(original, own_copy, draft, tmp_path):
    settings = {"threads": 1, "draft": str(draft), "speculation": "fixed", "prefix_cache": False}
    assert fingerprint(own_copy, chat_template=TEMPLATE, **settings) == original
    assert fingerprint(write_folder(tmp_path / "shards", shard_size="200KB")) == original


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "none"},
        {"kv_cache_dtype": "int8"},
        {"chat_template": OTHER_TEMPLATE},
        {"sampling_defaults": {"temperature": 0.3}},
        {"max_tokens_limit": 5},
    ],
)
def test_it_follows_the_settings(original, target, settings):
    assert fingerprint(target, **settings) != original


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"rms_norm_eps": 0.1}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"chat_template": OTHER_TEMPLATE}),
        ("tokenizer_config.json", {"bos_token": "<|endoftext|>"}),
        ("generation_config.json", {"eos_token_id": [2, 7]}),
        ("generation_config.json", {"top_k": 3}),
        ("generation_config.json", {"suppress_tokens": [9]}),
        ("generation_config.json", {"begin_suppress_tokens": [9]}),
        ("generation_config.json", {"stop_strings": ["river"]}),
    ],
)
def test_it_follows_the_files(original, own_copy, file, changes):
    edit_json(own_copy / file, **changes)
    assert fingerprint(own_copy) != original


def test_it_follows_the_template_for_tools(original, own_copy):
    (own_copy / "additional_chat_templates").mkdir()
    (own_copy / "additional_chat_templates/tool_use.jinja").write_text(OTHER_TEMPLATE)
    assert fingerprint(own_copy) != original


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("model.embed_tokens.weight", (77, 5)),
        ("model.layers.1.mlp.down_proj.weight", (7, 5)),
        ("model.layers.1.input_layernorm.weight", 5),
    ],
)
def test_it_follows_a_single_weight_that_changes_in_place(original, own_copy, name, place):
    assert fingerprint(own_copy) == original
    tensors = load_file(path := own_copy / "model.safetensors")
    tensors[name][place] += 1
    save_file(tensors, path, metadata={"format": "pt"})
    os.utime(path, (path.stat().st_mtime + 2,) * 2)
    assert fingerprint(own_copy) != original


def test_it_reads_no_matrix_once_they_are_packed(original, target, monkeypatch):
    def read(file, offset, count):
        counts.append(count)
        return read_really(file, offset, count)

    counts, read_really = [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", read)
    assert fingerprint(target) == original
    assert 0 < sum(counts) < (target / "model.safetensors").stat().st_size / 10


def test_it_follows_the_metadata_of_a_gguf_file(target, tmp_path):
    edits = [
        None,
        lambda writer: writer.add_chat_template(OTHER_TEMPLATE),
        lambda writer: writer.add_tokenizer_pre("qwen2"),
        lambda writer: (writer.add_bos_token_id(0), writer.add_add_bos_token(True)),
    ]
    files = (write_gguf(tmp_path / f"{n}.gguf", target, edit=edit) for n, edit in enumerate(edits))
    assert len(set(map(fingerprint, files))) == len(edits)
