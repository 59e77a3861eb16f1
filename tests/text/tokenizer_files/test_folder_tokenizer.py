"""The ways in which a folder can hold its tokenizer, against transformers."""

import json

import pytest
import transformers

from outrider import ModelError
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from tests.support.checkpoints import edit_json, train_tokenizer
from tests.text.samples import FRAGMENTS, mixed_texts

TAGS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "<|far|>"]
START = {"__type": "AddedToken", "content": "<|im_start|>", "normalized": True, "lstrip": False}
LAYOUTS = {
    "bare": ("gpt2", {}, {}),
    "opt": ("opt", {"add_bos_token": True, "bos_token": START, "pad_token": "<|far|>"}, {}),
    "prefix space": ("gpt2", {"add_prefix_space": True}, {}),
    "listed": (
        "gpt2",
        {"tokenizer_class": "GPT2TokenizerFast", "additional_special_tokens": ["<|far|>"]},
        {"<think>": 300, "<|far|>": 301},
    ),
    "qwen": (
        "qwen2",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "added_tokens_decoder": {
                "2": {"content": "<|im_end|>", "special": True, "normalized": False},
                "300": {"content": "<think>", "special": False, "rstrip": True},
            },
        },
        {},
    ),
}


def write_vocab_files(folder, model_type="gpt2", settings=None, added=None):
    train_tokenizer("".join(FRAGMENTS) * 2).model.save(str(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings or {}))
    if added:
        (folder / "added_tokens.json").write_text(json.dumps(added))
    return folder


def assert_same_as_transformers(folder):
    ours, theirs = load_folder_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in mixed_texts(40, TAGS):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), text
    assert ours.special == set(theirs.all_special_ids)
    assert ours.end_tokens == {theirs.eos_token_id}
    assert ours.named_tokens == theirs.special_tokens_map


@pytest.mark.parametrize("layout", LAYOUTS)
def test_vocab_and_merges_give_the_ids_of_transformers(tmp_path, layout):
    assert_same_as_transformers(write_vocab_files(tmp_path, *LAYOUTS[layout]))


def test_add_bos_token_does_not_overrule_a_tokenizer_json(tmp_path):
    write_vocab_files(tmp_path, settings={"add_bos_token": True})
    train_tokenizer().save(str(tmp_path / "tokenizer.json"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert load_folder_tokenizer(tmp_path).encode("", True) == theirs.encode("") == []


def test_files_saved_on_windows_read_the_same(tmp_path):
    text = "".join(FRAGMENTS)
    expected = load_folder_tokenizer(write_vocab_files(tmp_path)).encode(text, True)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_folder_tokenizer(tmp_path).encode(text, True) == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("merges.txt", None, "cannot read .*merges.txt"),
        ("merges.txt", "", "merges.txt holds no merges"),
        ("merges.txt", "#version: 0.2\nzz zz\n", "merges.txt, line 2: 'zz zz'"),
        ("vocab.json", '{"a": "b"}', "vocab.json gives 'a' the id 'b'"),
        ("tokenizer_config.json", '{"tokenizer_class": "BartTokenizer"}', "not BartTokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [1]}', "damaged tokenizer"),
        *[
            (file, "version https://git-lfs.github.com/spec/v1\n", f"{file} is only a Git LFS")
            for file in ("tokenizer.json", "vocab.json", "merges.txt")
        ],
    ],
)
def test_a_bad_file_is_named(tmp_path, file, content, message):
    path = write_vocab_files(tmp_path) / file
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(ModelError, match=message):
        load_folder_tokenizer(tmp_path)


def test_sentencepieces_own_file_is_refused_with_advice(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(ModelError, match=r"no tokenizer\.json: .*save_pretrained.*GGUF"):
        load_folder_tokenizer(tmp_path)


def test_every_listed_end_token_counts(own_copy):
    edit_json(own_copy / "generation_config.json", eos_token_id=[0, 7])
    assert load_folder_tokenizer(own_copy).end_tokens == {0, 2, 7}


def test_a_tokenizers_own_truncation_never_cuts_a_prompt(own_copy):
    library = train_tokenizer()
    library.enable_truncation(4)
    library.save(str(own_copy / "tokenizer.json"))
    assert len(load_folder_tokenizer(own_copy).encode("0123456789", True)) == 10


@pytest.mark.parametrize("as_files", [True, False])
def test_a_template_for_tools_is_found_wherever_transformers_saves_it(tmp_path, as_files):
    library = transformers.PreTrainedTokenizerFast(tokenizer_object=train_tokenizer())
    library.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    library.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert (tmp_path / "chat_template.jinja").exists() == as_files
    tokenizer = load_folder_tokenizer(tmp_path)
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("{{ 1 }}", "{{ 2 }}")


@pytest.mark.parametrize(("own", "expected"), [(None, "{{ 2 }}"), ("{{ 1 }}", "{{ 1 }}")])
def test_a_processors_template_serves_a_tokenizer_that_has_none(tmp_path, own, expected):
    train_tokenizer().save(str(tmp_path / "tokenizer.json"))
    for file, template in ("tokenizer_config.json", own), ("chat_template.json", "{{ 2 }}"):
        (tmp_path / file).write_text(json.dumps({"chat_template": template}))
    assert load_folder_tokenizer(tmp_path).chat_template == expected


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": LAYOUTS["qwen"][1] | {"tokenizer_class": None}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"1": START | {"rstrip": True}}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<think>", "<|far|>"]}},
        {"tokenizer_config.json": {"sep_token": "<think>", "tool_token": "<|im_start|>"}},
        {"tokenizer_config.json": {"extra_special_tokens": {"far_token": "<|far|>"}}},
        {"added_tokens.json": {"<|far|>": 301, "<think>": 300, "<|im_start|>": 1}},
        {"special_tokens_map.json": {"eos_token": "<|endoftext|>"}},
        {
            "tokenizer_config.json": {"added_tokens_decoder": {}},
            "special_tokens_map.json": {"eos_token": "<|endoftext|>", "bos_token": "<think>"},
        },
    ],
)
def test_the_files_beside_a_tokenizer_json_count_as_in_transformers(tmp_path, files):
    train_tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>"} | files.get("tokenizer_config.json", {})
    for name, content in (files | {"tokenizer_config.json": settings}).items():
        (tmp_path / name).write_text(json.dumps(content))
    ours = load_folder_tokenizer(tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for text in mixed_texts(40, TAGS):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), text
    special = {index for index, token in theirs.added_tokens_decoder.items() if token.special}
    assert ours.special == special - {ours.token_named("<think>")}
    assert ours.end_tokens == {theirs.eos_token_id}
    assert ours.named_tokens == theirs.special_tokens_map
