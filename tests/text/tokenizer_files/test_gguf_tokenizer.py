"""Tokenizers rebuilt from GGUF metadata."""

import pytest
from gguf import TokenType
from tokenizers import pre_tokenizers

from outrider import ModelError
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.tokenizer_files.byte_level import PRE_TOKENIZERS, byte_level_backend
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.vocabulary import vocabulary_difference
from tests.text.samples import mixed_texts

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
LEARNED = ["<unk>", "<s>", "</s>", "<0x0A>", "▁▁", "▁a", "▁", "a"]
LEARNED_KINDS = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, TokenType.BYTE]


def load(architecture="llama", template="", **fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    general = {"general.architecture": architecture, "tokenizer.chat_template": template}
    return load_gguf_tokenizer("m.gguf", metadata | general)


def byte_level(more=(), kind=TokenType.CONTROL, **fields):
    kinds = [TokenType.NORMAL] * 256 + [kind] * len(more)
    usual = {"model": "gpt2", "pre": "gpt-2", "tokens": [*BYTES, *more], "token_type": kinds}
    return load(**usual | fields)


def sentencepiece(more=(), **fields):
    kinds = LEARNED_KINDS + [TokenType.NORMAL] * 4 + [TokenType.CONTROL] * len(more)
    return load(**{"model": "llama", "tokens": [*LEARNED, *more], "token_type": kinds} | fields)


def cut(tokenizer, text):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text, False)]


def ends(tokenizer):
    return {tokenizer.decode([token]) for token in tokenizer.end_tokens}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "We|'|LL| getURL| 1234|:/|Ċ|/"),
        ("refact", "We|'|LL| getURL| |1|2|3|4|:/|Ċ|/"),
        ("llama-bpe", "We|'LL| getURL| |123|4|:/Ċ|/"),
        ("qwen2", "We|'LL| getURL| |1|2|3|4|:/Ċ|/"),
        ("tekken", "We|'LL| get|URL| |1|2|3|4|:/Ċ/"),
        ("gpt-4o", "We'LL| get|URL| |123|4|:/Ċ/"),
        ("kimi-k2", "We'LL| get|URL| |123|4|:/Ċ|/"),
        ("deepseek-v3", "We|'LL| getURL| |123|4|:/Ċ|/"),
        ("deepseek-coder", "We|'|LL| getURL| |1|2|3|4|:/|Ċ|/"),
    ],
)
def test_each_family_has_its_own_words(pre, words):
    splitter = byte_level_backend({}, [], PRE_TOKENIZERS[pre]).pre_tokenizer
    found = [word for word, _ in splitter.pre_tokenize_str("We'LL getURL 1234:/\n/")]
    assert "|".join(found).replace("Ġ", " ") == words


@pytest.mark.parametrize(("pre", "count"), [("qwen2", 3), ("qwen35", 1)])
def test_a_vowel_sign_is_a_part_of_its_word_since_qwen35(pre, count):
    splitter = byte_level_backend({}, [], PRE_TOKENIZERS[pre]).pre_tokenizer
    assert len(splitter.pre_tokenize_str("किताब")) == count


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_no_text_is_lost_and_only_qwen_composes_accents(pre):
    tokenizer, apart = byte_level(pre=pre), "e\N{COMBINING ACUTE ACCENT}"
    for text in mixed_texts(5):
        expected = text.replace(apart, "é") if "qwen" in pre else text
        assert tokenizer.decode(tokenizer.encode(text, True)) == expected


@pytest.mark.parametrize(("pre", "pieces"), [("glm4", ["ab"]), ("dbrx", ["a", "b"])])
def test_some_families_take_a_whole_word_without_merging(pre, pieces):
    assert cut(byte_level(["ab"], TokenType.NORMAL, pre=pre), "ab") == pieces


@pytest.mark.parametrize(
    ("fields", "assumed"),
    [
        ({"pre": "default"}, "gpt-2"),
        ({"pre": None, "architecture": "qwen2"}, "qwen2"),
        ({"pre": None, "more": ["<|begin_of_text|>"]}, "llama-bpe"),
        ({"pre": None, "more": ["<\uff5cfim\u2581hole\uff5c>"]}, "deepseek-coder"),
    ],
)
def test_an_unnamed_pre_tokenizer_is_guessed_aloud(fields, assumed, caplog):
    byte_level(**fields)
    assert f"m.gguf names no pre-tokenizer, so {assumed} is assumed" in caplog.text


def test_a_guess_that_the_vocabulary_contradicts_is_refused():
    fields = {"more": ["ab", "(ab"], "kind": TokenType.NORMAL, "merges": ["a b", "( ab"]}
    assert cut(byte_level(**fields, pre=None, architecture="qwen2"), "(ab") == ["(ab"]
    with pytest.raises(ModelError, match=r"would never make its token '\(ab'"):
        byte_level(**fields, pre=None)


@pytest.mark.parametrize(("architecture", "count"), [("granitemoe", 3), ("llama", 2)])
def test_granite_is_named_refact_but_splits_as_gpt2(architecture, count):
    fields = {"pre": "refact", "merges": ["Ċ Ċ"], "architecture": architecture}
    assert len(cut(byte_level(["ĊĊ"], TokenType.NORMAL, **fields), "\n\n1")) == count


def test_the_next_speakers_mark_ends_a_reply_only_in_glm():
    markers = ["<|user|>", "<|observation|>", "<|end|>", "<|endoftext|>"]
    assert ends(byte_level(markers)) == {"<|end|>", "<|endoftext|>"}
    assert ends(byte_level(["[gMASK]", *markers])) == set(markers)


def test_the_end_of_a_harmony_message_does_not_end_the_reply():
    markers = ["<|return|>", "<|call|>", "<|endoftext|>"]
    assert ends(byte_level(["<|channel|>", "<|end|>", *markers], pre="gpt-4o")) == set(markers)


def test_an_ordinary_token_is_a_marker_only_if_the_template_writes_it():
    tokens = ["</s>", "<|endoftext|>", "<|im_end|>"]
    tokenizer = byte_level(tokens, TokenType.NORMAL, template="{{ x }}</s><|im_end|>")
    assert ends(tokenizer) == {"<|im_end|>"}
    assert cut(tokenizer, "</s><|im_end|>") == [*"</s>", "<|im_end|>"]


@pytest.mark.parametrize("kind", [TokenType.UNUSED, TokenType.USER_DEFINED, TokenType.UNKNOWN])
def test_padding_of_any_type_is_no_part_of_the_vocabulary(kind):
    padded, draft = byte_level(["[PAD256]", "[PAD257]"], kind), byte_level(["<|tool|>"])
    assert padded.pieces == byte_level().pieces
    assert vocabulary_difference(padded, draft) is None


def test_a_gap_spells_nothing_and_moves_no_id(capfd):
    tokenizer = byte_level(["[PAD256]", "<|end|>"])
    assert tokenizer.pieces[256:] == [b"", b"<|end|>"]
    assert tokenizer.encode("<|end|>", False) == [257]
    assert len(tokenizer.encode_verbatim("<|end|>")) == 7
    assert not capfd.readouterr().out
    assert vocabulary_difference(tokenizer, byte_level()) is None


@pytest.mark.parametrize(
    ("fields", "pieces"),
    [
        ({}, [" a", "</s>", " ", " a", "</s>", " a"]),
        ({"more": ["[INST]"]}, [" a", "</s>", " a", "</s>", "a"]),
        ({"template": "{{ ' [INST] ' }}"}, [" a", "</s>", " a", "</s>", "a"]),
        ({"metaspace.prepend_scheme": "always"}, [" a", "</s>", " a", "</s>", " a"]),
        ({"add_space_prefix": False}, ["a", "</s>", " a", "</s>", "a"]),
    ],
)
def test_where_sentencepiece_puts_in_a_space(fields, pieces):
    tokenizer = sentencepiece(**fields)
    assert cut(tokenizer, "a</s> a</s>a") == pieces
    assert tokenizer.decode(tokenizer.encode_verbatim("a a")) == "a a"


def test_phis_markers_swallow_white_space():
    phi3 = sentencepiece(["<|user|>", "<|endoftext|>"], architecture="phi3")
    assert cut(phi3, "<|user|>\na<|endoftext|>\n") == ["<|user|>", " a", "<|endoftext|>", " ", "\n"]
    phi4 = byte_level(["<|im_end|>"], architecture="phi3", pre="dbrx")
    assert cut(phi4, "a <|im_end|>\nb") == ["a", "<|im_end|>", "b"]


def test_an_old_file_needs_only_its_tokens():
    tokenizer = sentencepiece(token_type=None)
    tokens = tokenizer.encode("a  a\n</s>", add_special_tokens=True)
    assert [LEARNED[token] for token in tokens] == ["<s>", "▁a", "▁", "▁a", "<0x0A>", "</s>"]
    assert ends(tokenizer) == {"</s>"}


def test_token_types_must_match_the_tokens():
    with pytest.raises(ModelError, match="damaged tokenizer: it has 256 tokens and 2 token types"):
        byte_level(token_type=[1, 1])


def test_gemma_4_merges_as_listed_and_falls_back_on_bytes():
    markers = ["<eos>", "<bos>", "<|turn>", "<turn|>", "<|tool_response>"]
    learned = ["<0xC3>", "<0xA9>", "▁", "a", "\n", "▁a", "▁▁", "\n\n"]
    kinds = [TokenType.CONTROL] * 4 + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * 8
    fields = {"tokens": markers + learned, "token_type": kinds, "bos_token_id": 1}
    tokenizer = load(model="gemma4", merges=["\n \n", "▁ ▁", "▁ a"], **fields)
    assert cut(tokenizer, "a a  a\n\n<turn|>a") == ["a", " a", "  ", "a", "\n\n", "<turn|>", "a"]
    assert tokenizer.encode("é", True) == [1, 5, 6]
    assert ends(tokenizer) == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize("run", ["  ", "▁▁"])
def test_gemma_3s_added_runs_of_spaces_are_found_and_spelled(run):
    tokens = ["<pad>", "<eos>", "<bos>", "<end_of_turn>", run, "▁", "a"]
    kinds = [TokenType.CONTROL] * 4 + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * 2
    fields = {"bos_token_id": 2, "eos_token_id": 1, "add_space_prefix": False}
    tokenizer = load(model="llama", tokens=tokens, token_type=kinds, **fields)
    assert cut(tokenizer, "a  a a") == ["a", "  ", "a", " ", "a"]
    assert ends(tokenizer) == {"<eos>", "<end_of_turn>"}


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    kind = TokenType
    words = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *words]
    fields = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0] * 5 + list(words.values()),
        "token_type": [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 2, *[kind.NORMAL] * 7],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer = load_gguf_tokenizer("m", {f"tokenizer.ggml.{k}": v for k, v in fields.items()})
    ids = tokenizer.encode("abc é</s>", add_special_tokens=True)
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert "".join(map(Detokenizer(tokenizer, StopStrings([])).push, ids)) == " abc é"
