"""Rebuilds a tokenizer from a GGUF file's metadata: byte-level BPE or SentencePiece."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import tokenizers

from outrider.api.errors import ModelError, first_line
from outrider.text.pieces import SENTENCEPIECE_SPACE
from outrider.text.tokenizer import Tokenizer, set_bos_and_eos
from outrider.text.tokenizer_files import gguf_tokens
from outrider.text.tokenizer_files import sentencepiece_bpe as spm
from outrider.text.tokenizer_files.byte_level import PRE_TOKENIZERS, BpeConfig, byte_level_backend

logger = logging.getLogger(__name__)

# The chat template's name for each token, and GGUF's.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Tokens that identify a family, for files that name no pre-tokenizer.
_PRE_TOKENIZER_BY_TOKEN = {
    "<|begin_of_text|>": "llama-bpe",
    "[gMASK]": "glm4",
    "[INST]": "tekken",
    "<\uff5cfim\u2581hole\uff5c>": "deepseek-coder",
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>": "deepseek-llm",
}
_MERGES_TRIED, _MAX_SPLIT_FRACTION = 2000, 0.02


def load_gguf_tokenizer(name: str, metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        return _build(name, fields)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except KeyError as error:
        raise ModelError(
            f"{name} lacks the tokenizer field tokenizer.ggml.{error.args[0]}"
        ) from None
    except Exception as error:  # Any field may be of any type, and the library raises Exception.
        raise ModelError(f"{name} has a damaged tokenizer: {first_line(error)}") from None


def _build(name: str, fields: Mapping[str, Any]) -> Tokenizer:
    vocabulary = gguf_tokens.vocabulary_of(fields)
    roles = _tokens_by_role(fields, vocabulary)
    added = gguf_tokens.added_tokens(fields, vocabulary, set(roles.values()))
    added_texts = {token.content for token in added}

    if fields["model"] == "gpt2":
        config = _pre_tokenizer_config(name, fields, added_texts)
        backend = byte_level_backend(vocabulary, fields.get("merges", []), config)
        if not _names_a_pre_tokenizer(fields):
            _check_guessed_pre_tokenizer(backend, fields.get("merges", []))
        add_bos = config.add_bos
    elif fields["model"] == "llama":
        backend, add_bos = _sentencepiece(fields, vocabulary, added_texts), True
    elif fields["model"] == "gemma4":
        merges = [merge.partition(" ")[::2] for merge in fields["merges"]]
        backend, add_bos = spm.build_backend(vocabulary, merges, "never"), True
    else:
        raise ModelError(
            f"its tokenizer is {fields['model']!r}; supported are 'gpt2', 'llama' and 'gemma4'"
        )
    backend.add_tokens(added)
    # Gemma 4 is incoherent without its start token, so llama.cpp overrules files that say no.
    add_bos = fields["model"] == "gemma4" or fields.get("add_bos_token", add_bos)
    start = vocabulary[roles["bos"]] if add_bos and "bos" in roles else None
    end = vocabulary[roles["eos"]] if fields.get("add_eos_token") and "eos" in roles else None
    set_bos_and_eos(backend, start, end)

    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    ends += gguf_tokens.end_of_turn_tokens(added_texts)
    named = {key: roles[role] for key, role in _ROLES.items() if role in roles}
    templates = (fields.get(f"tokenizer.chat_template{use}") for use in ("", ".tool_use"))
    return Tokenizer(
        backend,
        [vocabulary[token] for token in ends],
        named,
        *(each if isinstance(each, str) else None for each in templates),
        chat_start=start,
    )


def _tokens_by_role(fields: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, str]:
    suffix, tokens = "_token_id", fields["tokens"]
    ids = {key.removesuffix(suffix): value for key, value in fields.items() if key.endswith(suffix)}
    if fields["model"] == "llama":
        ids = _SENTENCEPIECE_IDS | ids
    return {
        role: tokens[index]
        for role, index in ids.items()
        if 0 <= index < len(tokens) and tokens[index] in vocabulary
    }


def _names_a_pre_tokenizer(fields: Mapping[str, Any]) -> bool:
    return (fields.get("pre") or "default") != "default"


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


def _pre_tokenizer_config(
    name: str, fields: Mapping[str, Any], added_texts: Collection[str]
) -> BpeConfig:
    pre, architecture = str(fields.get("pre")), str(fields.get("general.architecture"))
    if not _names_a_pre_tokenizer(fields):
        hints = (family for text, family in _PRE_TOKENIZER_BY_TOKEN.items() if text in added_texts)
        pre = "qwen2" if architecture.startswith("qwen") else next(hints, "gpt-2")
        logger.warning(
            "%s names no pre-tokenizer, so %s is assumed; a newer conversion would say", name, pre
        )
    if pre == "refact" and architecture.startswith("granite"):
        pre = "gpt-2"  # The converter mistakes Granite for Refact, which splits digits.
    if pre not in PRE_TOKENIZERS:
        raise ModelError(f"its pre-tokenizer is {pre!r}; supported are {', '.join(PRE_TOKENIZERS)}")
    return replace(PRE_TOKENIZERS[pre], nfc=fields.get("normalizer.nfc", PRE_TOKENIZERS[pre].nfc))


def _sentencepiece(
    fields: Mapping[str, Any], vocabulary: dict[str, int], added_texts: Collection[str]
) -> tokenizers.Tokenizer:
    scores = fields.get("scores") or [0.0] * len(fields["tokens"])
    # Gemma adds its runs of spaces. Unless a file has them as real spaces, only merges find them.
    learned = {
        token: scores[index]
        for token, index in vocabulary.items()
        if token not in added_texts or not token.strip(SENTENCEPIECE_SPACE)
    }
    merges = spm.merges_from_scores(learned)
    return spm.build_backend(vocabulary, merges, _space_prefix(fields, added_texts))


def _space_prefix(fields: Mapping[str, Any], added_texts: Collection[str]) -> spm.SpacePrefix:
    if not fields.get("add_space_prefix", True):
        return "never"
    if stated := fields.get("metaspace.prepend_scheme"):
        return cast("spm.SpacePrefix", stated)  # The library refuses any other.
    # Mistral's templates write the space after [INST] themselves, and it must not be doubled.
    template = str(fields.get("tokenizer.chat_template", ""))
    return "first" if "[INST]" in added_texts or " [INST]" in template else "legacy"
