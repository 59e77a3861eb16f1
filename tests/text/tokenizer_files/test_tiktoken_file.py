"""Kimi's tokenizer, from a folder and from GGUF, against tiktoken's rule for merging."""

import json
from base64 import b64encode
from itertools import pairwise

import pytest
from gguf import TokenType
from hypothesis import assume, given
from hypothesis import strategies as st

from outrider import ModelError
from outrider.text.tokenizer import BYTE_BY_CHARACTER
from outrider.text.tokenizer_files.byte_level import KIMI, byte_level_backend
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.tokenizer_files.tiktoken_file import read_ranks
from tests.text.samples import FRAGMENTS, mixed_texts

PIECES = [each.encode() for each in FRAGMENTS]
# Short runs of the fragments' bytes. Some of them can be made in two ways, and some in none.
LEARNED = {
    p[at : at + n]: None for n in (3, 2, 5, 4) for p in PIECES for at in range(len(p) - n + 1)
}
TOKENS = [*(bytes([byte]) for byte in range(256)), *LEARNED]
RANKS = {token: rank for rank, token in enumerate(TOKENS)}
LINES = [f"{b64encode(token).decode()} {rank}" for token, rank in RANKS.items()]
# A gap is left between the ids, as in the published folders.
ADDED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_middle|>": 17, "<think>": 22}
SPLITTER = byte_level_backend({}, [], KIMI).pre_tokenizer


def write(folder, lines=LINES, newline="\n", start="", **changes):
    described = {
        len(TOKENS) + place: {"content": text, "special": text != "<think>", "normalized": False}
        for text, place in ADDED.items()
    }
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    settings |= {"added_tokens_decoder": described} | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tiktoken.model").write_bytes((start + newline.join([*lines, ""])).encode())
    return folder


def words_of(text):
    spelled = (word for word, _ in SPLITTER.pre_tokenize_str(text))
    return [word.translate(BYTE_BY_CHARACTER).encode("latin-1") for word in spelled]


def merged(word):
    parts = [word] if word in RANKS else [bytes([byte]) for byte in word]
    while pairs := [
        (RANKS[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in RANKS
    ]:
        _, at = min(pairs)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [RANKS[part] for part in parts]


def test_han_characters_make_words_of_their_own():
    assert [word.decode() for word in words_of("a你好B's です")] == ["a", "你好", "B's", " です"]


def test_a_folder_and_a_file_without_merges_join_the_pair_of_lowest_rank(tmp_path):
    folder = load_folder_tokenizer(write(tmp_path))
    fields = {
        "model": "gpt2",
        "pre": "kimi-k2",
        "tokens": list(read_ranks(tmp_path / "tiktoken.model")),
        "token_type": [TokenType.NORMAL] * len(TOKENS),
    }
    file = load_gguf_tokenizer("m.gguf", {f"tokenizer.ggml.{k}": v for k, v in fields.items()})
    for text in mixed_texts(60):
        expected = [token for word in words_of(text) for token in merged(word)]
        assert folder.encode(text, True) == file.encode(text, True) == expected, text
        assert folder.decode(expected) == text


def test_added_tokens_keep_their_ids_among_the_reserved_ones(tmp_path):
    tokenizer, first = load_folder_tokenizer(write(tmp_path)), len(TOKENS)
    assert tokenizer.encode("".join(ADDED), True) == [first + place for place in ADDED.values()]
    assert len(tokenizer.pieces) == first + 256
    assert tokenizer.end_tokens == {first + ADDED["[EOS]"], first + ADDED["<|im_end|>"]}
    assert set(range(first, first + 256)) - tokenizer.special == {first + ADDED["<think>"]}


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    expected = load_folder_tokenizer(write(tmp_path)).digest()
    assert (
        load_folder_tokenizer(write(tmp_path, newline="\r\n", start="\ufeff")).digest() == expected
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lines": LINES[:100]}, "lacks a token for some of the 256 bytes"),
        ({"added_tokens_decoder": {"3": {"content": "<x>"}}}, "with the id 3"),
        ({"lines": [*LINES[:300], *LINES[301:]]}, "line 301: .* with the rank 300"),
        ({"lines": [*LINES[:300], "YQ== 300"]}, "line 301: 'YQ== 300' is not a new token"),
        ({"lines": ["<html>"]}, "line 1: '<html>'"),
        ({"tokenizer_class": "QWenTokenizer"}, "only for Kimi's .* not QWenTokenizer"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        load_folder_tokenizer(write(tmp_path, **changes))


@given(at=st.integers(0, len(LINES) - 1), line=st.text("YQ=/+ \t-_0129é٣", max_size=12))
def test_a_damaged_line_is_named(tmp_path_factory, at, line):
    assume(line.strip())
    folder = write(tmp_path_factory.mktemp("kimi"), [*LINES[:at], line, *LINES[at:]])
    with pytest.raises(ModelError, match=f"line ({at + 1}|{at + 2}):"):
        read_ranks(folder / "tiktoken.model")
