"""Rebuilds a tokenizer from a GGUF file's metadata: byte-level BPE, SentencePiece or WordPiece."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from outrider.api.errors import ModelError, first_line
from outrider.text.tokenizer import SENTENCEPIECE_SPACE, Tokenizer, set_bos_and_eos
from outrider.text.tokenizer_files.byte_level import PRE_TOKENIZERS, byte_level_backend
from outrider.text.tokenizer_files.encoder_tokenizers import (
    set_pair_template,
    unigram_backend,
    wordpiece_backend,
)
from outrider.text.tokenizer_files.tiktoken_file import merges_by_rank

logger = logging.getLogger(__name__)

# The chat template's name for each token, and GGUF's.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# llama.cpp's ids for the roles that a file leaves out. GGUF spells "seperator" so.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
# Tokens that identify a family, for files that name no pre-tokenizer.
_PRE_TOKENIZER_BY_TOKEN = {
    "<|begin_of_text|>": "llama-bpe",
    "[gMASK]": "glm4",
    "[INST]": "tekken",
    "<\uff5cfim\u2581hole\uff5c>": "deepseek-coder",
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>": "deepseek-llm",
}
_MERGES_TRIED, _MAX_SPLIT_FRACTION = 2000, 0.02

# Converters fill the embedding table's spare rows with these, and have given them various types.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_ADDED_KINDS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# A file has room for few end tokens, but chat models are trained to stop at these as well.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 begins the tool's response, and stops there.
)
# In gpt-oss's Harmony format, <|end|> closes only one message of a reply, such as its reasoning.
_HARMONY_TOKEN, _HARMONY_END_TOKENS = "<|channel|>", ("<|return|>", "<|call|>", "<|endoftext|>")
_KEEP_SPACE_IN_PHI = ("<unk>", "<s>", "<|endoftext|>")


def load_gguf_tokenizer(name: str, metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        return _build(name, fields)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except KeyError as error:
        missing = f"tokenizer.ggml.{error.args[0]}"
        raise ModelError(f"{name} lacks the tokenizer field {missing}") from None
    except Exception as error:  # Any field may be of any type, and the library raises Exception.
        raise ModelError(f"{name} has a damaged tokenizer: {first_line(error)}") from None


def _build(name: str, fields: Mapping[str, Any]) -> Tokenizer:
    if fields["model"] == "bert":
        fields = {**fields, "tokens": _wordpiece_spellings(fields)}
    vocabulary = _vocabulary_of(fields)
    roles = _tokens_by_role(fields, vocabulary)
    added = _added_tokens(fields, vocabulary, set(roles.values()))
    added_texts = {token.content for token in added}

    add_bos = True
    if fields["model"] == "gpt2":
        backend, add_bos = _byte_level(name, fields, vocabulary, added_texts)
    elif fields["model"] == "llama":
        merges = _merges_from_scores(fields, vocabulary, added_texts)
        backend = _sentencepiece(vocabulary, merges, _space_prefix(fields, added_texts))
    elif fields["model"] == "gemma4":
        merges = [merge.partition(" ")[::2] for merge in fields["merges"]]
        backend = _sentencepiece(vocabulary, merges, "never")
    elif fields["model"] == "bert":
        lowercase = fields.get("normalizer.lowercase", True)
        strip_accents = fields.get("normalizer.strip_accents")
        backend = wordpiece_backend(vocabulary, roles["unknown"], lowercase, strip_accents)
    elif fields["model"] == "t5":
        backend = unigram_backend(
            list(zip(fields["tokens"], fields["scores"], strict=True)),
            vocabulary[roles["unknown"]],
            bytes(byte & 0xFF for byte in fields.get("precompiled_charsmap", ())),
            fields.get("remove_extra_whitespaces", False),
        )
    else:
        raise ModelError(
            f"its tokenizer is {fields['model']!r}; "
            "supported are 'gpt2', 'llama', 'gemma4', 'bert' and 't5'"
        )
    backend.add_tokens(added)
    # Gemma 4 is incoherent without its start token, so llama.cpp overrules files that say no.
    add_bos = fields["model"] == "gemma4" or fields.get("add_bos_token", add_bos)
    start = vocabulary[roles["bos"]] if add_bos and "bos" in roles else None
    end = vocabulary[roles["eos"]] if fields.get("add_eos_token") and "eos" in roles else None
    set_bos_and_eos(backend, start, end)
    if fields.get("general.architecture") in ("bert", "nomic-bert"):
        first, last = roles.get("cls") or roles["bos"], roles.get("seperator") or roles["eos"]
        set_pair_template(backend, vocabulary[first], vocabulary[last], fields["model"] != "bert")

    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    ends += _end_of_turn_tokens(added_texts)
    named = {key: roles[role] for key, role in _ROLES.items() if role in roles}
    templates = (fields.get(f"tokenizer.chat_template{use}") for use in ("", ".tool_use"))
    return Tokenizer(
        backend,
        [vocabulary[token] for token in ends],
        named,
        *(each if isinstance(each, str) else None for each in templates),
        chat_start=start,
    )


def _wordpiece_spellings(fields: Mapping[str, Any]) -> list[str]:
    """Mark the pieces that continue a word, as BERT does. GGUF marks those that begin one."""

    def spelled(token: str, kind: int) -> str:
        if token.startswith(SENTENCEPIECE_SPACE):
            return token[1:] or f"##{token}"
        is_bracketed = len(token) > 2 and token[0] == "[" and token[-1] == "]"
        return token if kind == TokenType.CONTROL or is_bracketed else f"##{token}"

    return [*map(spelled, fields["tokens"], _kinds(fields))]


def _tokens_by_role(fields: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, str]:
    suffix, tokens = "_token_id", fields["tokens"]
    ids = {key.removesuffix(suffix): value for key, value in fields.items() if key.endswith(suffix)}
    ids = _USUAL_IDS.get(fields["model"], {}) | ids
    return {
        role: tokens[index]
        for role, index in ids.items()
        if 0 <= index < len(tokens) and tokens[index] in vocabulary
    }


def _vocabulary_of(fields: Mapping[str, Any]) -> dict[str, int]:
    """Return the vocabulary without padding, as the model's original tokenizer has it."""
    tokens, kinds = fields["tokens"], _kinds(fields)
    size = len(tokens)
    while size and kinds[size - 1] == TokenType.UNUSED:
        size -= 1
    return {
        token: index for index, token in enumerate(tokens[:size]) if not _PADDING.fullmatch(token)
    }


def _added_tokens(
    fields: Mapping[str, Any], vocabulary: Mapping[str, int], named: Collection[str]
) -> list[AddedToken]:
    kinds, template = _kinds(fields), str(fields.get("tokenizer.chat_template", ""))
    typed, in_use = bool(fields.get("token_type")), {*named, *_CONTROL_TOKEN.findall(template)}
    # Phi's added tokens strip the white space after them, and Phi-4's before them too.
    phi = fields.get("general.architecture") == "phi3"
    lstrip = phi and fields.get("pre") == "dbrx"

    def is_added(token: str, kind: int) -> bool:
        if not typed:
            return token in named or bool(_CONTROL_TOKEN.fullmatch(token))
        # Old converters left some control tokens typed as ordinary tokens.
        return kind in _ADDED_KINDS or (token in in_use and bool(_CONTROL_TOKEN.fullmatch(token)))

    added = []
    for token, index in vocabulary.items():
        if is_added(token, kinds[index]):
            special = kinds[index] != TokenType.USER_DEFINED
            rstrip = lstrip or (phi and token not in _KEEP_SPACE_IN_PHI)
            flags = {"special": special, "normalized": False, "lstrip": lstrip, "rstrip": rstrip}
            added.append(AddedToken(token, **flags))
    return added


def _end_of_turn_tokens(added: Collection[str]) -> list[str]:
    ends = _HARMONY_END_TOKENS if _HARMONY_TOKEN in added else _END_TOKENS
    return [token for token in ends if token in added]


def _kinds(fields: Mapping[str, Any]) -> list[int]:
    count = len(fields["tokens"])
    kinds: list[int] = fields.get("token_type") or [TokenType.NORMAL] * count
    if len(kinds) != count:
        raise ValueError(f"it has {count:,} tokens and {len(kinds):,} token types")
    return kinds


def _byte_level(
    name: str, fields: Mapping[str, Any], vocabulary: dict[str, int], added_texts: Collection[str]
) -> tuple[tokenizers.Tokenizer, bool]:
    """Return a byte-level tokenizer, and whether its family adds a BOS."""
    pre, architecture = str(fields.get("pre") or "default"), str(fields.get("general.architecture"))
    if guessed := pre == "default":
        hints = (family for text, family in _PRE_TOKENIZER_BY_TOKEN.items() if text in added_texts)
        pre = "qwen2" if architecture.startswith("qwen") else next(hints, "gpt-2")
        logger.warning(
            "%s names no pre-tokenizer, so %s is assumed; a newer conversion would say", name, pre
        )
    if pre == "refact" and architecture.startswith("granite"):
        pre = "gpt-2"  # The converter mistakes Granite for Refact, which splits digits.
    if pre not in PRE_TOKENIZERS:
        raise ModelError(f"its pre-tokenizer is {pre!r}; supported are {', '.join(PRE_TOKENIZERS)}")
    config, merges = PRE_TOKENIZERS[pre], fields.get("merges", [])
    if (
        pre == "kimi-k2" and not merges
    ):  # Early files have only tiktoken's ranks, which are the ids.
        merges = merges_by_rank({t: i for t, i in vocabulary.items() if t not in added_texts})
    config = replace(config, nfc=fields.get("normalizer.nfc", config.nfc))
    backend = byte_level_backend(vocabulary, merges, config)
    if guessed:
        _check_guessed_pre_tokenizer(backend, merges)
    return backend, config.add_bos


def _check_guessed_pre_tokenizer(backend: tokenizers.Tokenizer, merges: Sequence[str]) -> None:
    """Refuse a guess that splits learned tokens: BPE only learns tokens within words."""
    sample = merges[:: max(1, len(merges) // _MERGES_TRIED)]
    texts = (backend.decoder.decode([merge.replace(" ", "")]) for merge in sample)
    whole = [text for text in texts if text.strip() and "\ufffd" not in text]
    cut = [text for text in whole if len(backend.pre_tokenizer.pre_tokenize_str(text)) > 1]
    if len(cut) > _MAX_SPLIT_FRACTION * len(whole):
        raise ModelError(
            f"it names no pre-tokenizer, and the likeliest would never make its token {cut[0]!r}; "
            "use a newer conversion, or name one with gguf-new-metadata --pre-tokenizer"
        )


def _sentencepiece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], space_prefix: str
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if space_prefix == "legacy":
        prepend = normalizers.Prepend(SENTENCEPIECE_SPACE)
        spell_spaces = normalizers.Replace(" ", SENTENCEPIECE_SPACE)
        backend.normalizer = normalizers.Sequence([spell_spaces, prepend])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space_prefix, split=False)
    backend.decoder = decoders.ByteFallback()
    return backend


def _merges_from_scores(
    fields: Mapping[str, Any], vocabulary: dict[str, int], added_texts: Collection[str]
) -> list[tuple[str, str]]:
    """Return merges that, like SentencePiece, join the pair that makes the best-scoring token."""
    scores = fields.get("scores") or [0.0] * len(fields["tokens"])
    # Only learned tokens can be made by merging, and the runs of spaces that Gemma adds: unless a
    # file has those as real spaces, only merges find them. Where a file has lost the scores, ids
    # give the order, but runs of spaces come last.
    ranks = {
        token: (-scores[index], not token.strip(SENTENCEPIECE_SPACE))
        for token, index in vocabulary.items()
        if token not in added_texts or not token.strip(SENTENCEPIECE_SPACE)
    }
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(token) - 1, 0, -1)  # Among equals, the leftmost grows first.
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def _space_prefix(fields: Mapping[str, Any], added_texts: Collection[str]) -> str:
    """Return which of the parts, into which added tokens cut a text, get a space before them.

    With "legacy", all do. The library's "always" and "first" add one only where there is none.
    """
    if not fields.get("add_space_prefix", True):
        return "never"
    if stated := fields.get("metaspace.prepend_scheme"):
        return str(stated)  # The library refuses a scheme that it does not know.
    # Mistral's templates write the space after [INST] themselves, and it must not be doubled.
    template = str(fields.get("tokenizer.chat_template", ""))
    return "first" if "[INST]" in added_texts or " [INST]" in template else "legacy"
