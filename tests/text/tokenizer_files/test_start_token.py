"""A chat begins as in llama.cpp with a GGUF file, and as in transformers with a folder."""

import pytest
import tokenizers
from gguf import TokenType

from outrider.text.tokenizer import set_bos_and_eos
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from tests.support.checkpoints import TEMPLATE
from tests.support.gguf_files import write_gguf
from tests.support.running import client_of
from tests.text.tokenizer_files.test_gguf_tokenizer import byte_level, load, sentencepiece


def opening(tokenizer, *pieces, add_special_tokens=False):
    tokens = tokenizer.encode_chat_pieces(pieces, add_special_tokens)
    return [tokenizer.decode([token]) for token in tokens]


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize("written", ["", "<s>", "\n  <s>"])
def test_a_file_that_asks_gets_exactly_one(written, add_special_tokens):
    tokenizer = byte_level(["<s>"], bos_token_id=256, add_bos_token=True)
    found = opening(tokenizer, f"{written}a<s>", add_special_tokens=add_special_tokens)
    assert found == ["<s>", "a", "<s>"]


def test_a_start_token_that_a_message_spells_is_not_taken_for_it():
    tokenizer = byte_level(["<s>"], bos_token_id=256, add_bos_token=True)
    assert opening(tokenizer, "<", "s>") == ["<s>", "<", "s", ">"]


def test_a_start_token_typed_as_an_ordinary_one_is_not_spelled_out_as_well():
    tokenizer = byte_level(["<s>"], kind=TokenType.NORMAL, bos_token_id=256, add_bos_token=True)
    assert opening(tokenizer, "<s>a") == ["<s>", "a"]


def test_a_file_that_does_not_ask_leaves_it_to_the_template():
    tokenizer = sentencepiece(add_bos_token=False)
    assert opening(tokenizer, "a") == [" a"]
    assert opening(tokenizer, "<s>a") == ["<s>", " a"]


def test_a_file_that_does_not_say_follows_its_family():
    assert opening(sentencepiece(), "a") == ["<s>", " a"]
    assert opening(byte_level(["<s>"], bos_token_id=256, pre="llama-bpe"), "a") == ["<s>", "a"]
    assert opening(byte_level(["<s>"], bos_token_id=256, pre="qwen2"), "a") == ["a"]


def test_gemma_4_gets_one_whatever_its_file_says():
    fields = {"tokens": ["<bos>", "a"], "bos_token_id": 0, "add_bos_token": False}
    assert opening(load(model="gemma4", merges=[], **fields), "a") == ["<bos>", "a"]


def test_an_end_token_that_a_file_asks_for_follows_a_text_but_not_a_chat():
    fields = {"bos_token_id": 256, "eos_token_id": 257, "add_bos_token": True}
    tokenizer = byte_level(["<s>", "</s>"], add_eos_token=True, **fields)
    assert tokenizer.decode(tokenizer.encode("a", True)) == "<s>a</s>"
    assert opening(tokenizer, "a") == ["<s>", "a"]


def test_a_folder_leaves_it_to_the_template(own_copy):
    backend = tokenizers.Tokenizer.from_file(path := str(own_copy / "tokenizer.json"))
    set_bos_and_eos(backend, 0, None)
    backend.save(path)
    tokenizer = load_folder_tokenizer(own_copy)
    assert opening(tokenizer, "a") == ["a"]
    assert opening(tokenizer, "a", add_special_tokens=True) == ["<|endoftext|>", "a"]


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + TEMPLATE])
def test_every_route_sees_the_same_prompt(target, tmp_path, template):
    def ask_for_it(writer):
        writer.add_bos_token_id(0)
        writer.add_add_bos_token(True)

    path = write_gguf(tmp_path / "model.gguf", target, edit=ask_for_it)
    body = {"messages": [{"role": "user", "content": "the river"}]}
    text = "<|im_start|>user\nthe river<|im_end|>\n<|im_start|>assistant\n"
    with client_of(path, chat_template=template, speculation="off") as http:
        expected = [0, *http.service.model.tokenizer.encode(text, False)]
        assert http.service.prompts.encode_chat(body["messages"]) == expected
        assert http.post("/tokenize", json=body).json()["tokens"] == expected
        counted = http.post("/v1/messages/count_tokens", json=body).json()
        reply = http.post("/v1/chat/completions", json=body | {"max_tokens": 1}).json()
        assert counted["input_tokens"] == reply["usage"]["prompt_tokens"] == len(expected)
