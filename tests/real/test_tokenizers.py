"""Published tokenizers, read from each form in which they come, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from gguf import TokenType
from huggingface_hub import snapshot_download

from outrider.frontend.chat.template import ChatTemplate
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.vocabulary import vocabulary_difference
from tests.text.samples import mixed_texts

pytestmark = pytest.mark.real_model

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
]


def download(model):
    return Path(snapshot_download(model, allow_patterns=FILES))


def assert_same_ids(ours, theirs):
    for text in mixed_texts(500, theirs.get_added_vocab()):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), text


def as_gguf_metadata(folder, pre):
    description = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    added = {token["content"]: token["id"] for token in description["added_tokens"]}
    vocabulary, merges = description["model"]["vocab"] | added, description["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [TokenType.CONTROL if token in added else TokenType.NORMAL for token in tokens]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, f"[PAD{len(tokens)}]"],
        "token_type": [*kinds, TokenType.UNUSED],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    config = json.loads((folder / "config.json").read_text())
    return metadata | {"general.architecture": config["model_type"]}


@pytest.mark.parametrize(
    ("model", "pre"), [(SMOLLM, "smollm"), (GRANITE, "refact"), (GPT2, "gpt-2")]
)
def test_a_folder_and_its_gguf_agree_and_can_draft_for_each_other(model, pre):
    folder = download(model)
    original = load_folder_tokenizer(folder)
    rebuilt = load_gguf_tokenizer(model, as_gguf_metadata(folder, pre))
    published = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    assert_same_ids(original, published)
    assert_same_ids(rebuilt, published)
    assert rebuilt.pieces == original.pieces
    assert vocabulary_difference(rebuilt, original) is None
    assert vocabulary_difference(original, rebuilt) is None


@pytest.mark.parametrize("model", [GRANITE, GPT2])
def test_vocab_and_merges_do_without_a_tokenizer_json(model, tmp_path):
    whole = download(model)
    folder = shutil.copytree(whole, tmp_path / "m", ignore=lambda _, names: set(names) - set(FILES))
    (folder / "tokenizer.json").unlink()
    ours, theirs = load_folder_tokenizer(folder), transformers.GPT2Tokenizer.from_pretrained(folder)
    assert_same_ids(ours, theirs)
    assert ours.end_tokens == {theirs.eos_token_id}
    assert ours.pieces == load_folder_tokenizer(whole).pieces


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "wait"}}]])
def test_granites_template_renders_as_in_transformers(system, tools):
    folder, messages = download(GRANITE), [*system, {"role": "user", "content": "Hello <é>"}]
    ours, theirs = load_folder_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    template = ChatTemplate(ours.chat_template, ours.named_tokens)
    assert template.render(messages, 10_000, {"tools": tools}) == theirs.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )
