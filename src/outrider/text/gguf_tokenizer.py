"""Rebuilds a tokenizer from a GGUF file's metadata: byte-level BPE or SentencePiece."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from outrider.core.errors import ModelError, first_line
from outrider.text.tokenizer import SENTENCEPIECE_SPACE, Tokenizer

# GGUF only names the pre-tokenizer. These are the splits of the models that the names stand for.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "starcoder": [r"\p{N}", _GPT2],
    "refact": [r"\p{N}", _GPT2],
    **{name: [_LLAMA3] for name in _LLAMA3_NAMES},
}
# A file has room for one end token, but chat models are trained to stop at these as well.
_END_MARKERS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>")
_TOKEN_KEYS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def load_gguf_tokenizer(name: str, metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        return _build(fields)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except KeyError as error:
        raise ModelError(
            f"{name} lacks the tokenizer field tokenizer.ggml.{error.args[0]}"
        ) from None
    except Exception as error:  # any field may be of any type, and the library raises Exception
        raise ModelError(f"{name} has a damaged tokenizer: {first_line(error)}") from None


def _build(fields: Mapping[str, Any]) -> Tokenizer:
    tokens: list[str] = list(fields["tokens"])
    kinds = fields.get("token_type") or [TokenType.NORMAL] * len(tokens)
    typed = list(zip(tokens, kinds, strict=True))
    while typed[-1][1] == TokenType.UNUSED:  # rows that only pad the embedding table
        typed.pop()
    vocabulary = {token: index for index, (token, _) in enumerate(typed)}

    if fields["model"] == "gpt2":
        backend, adds_bos = _byte_level(vocabulary, fields), fields.get("pre") in _LLAMA3_NAMES
    elif fields["model"] == "llama":
        backend, adds_bos = _sentencepiece(vocabulary, fields), True
    else:
        raise ModelError(f"its tokenizer is {fields['model']!r}; supported are 'gpt2' and 'llama'")
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in typed
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )

    ids = {key: index for key, index in _named_ids(fields).items() if 0 <= index < len(typed)}
    if fields.get("add_bos_token", adds_bos) and "bos" in ids:
        backend.post_processor = processors.TemplateProcessing(
            single="BOS $A", special_tokens=[("BOS", ids["bos"])]
        )
    end_tokens = [ids[key] for key in ("eos", "eot", "eom") if key in ids]
    end_tokens += [vocabulary[marker] for marker in _END_MARKERS if marker in vocabulary]
    named = {name: tokens[ids[key]] for name, key in _TOKEN_KEYS.items() if key in ids}
    templates = (fields.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    return Tokenizer(
        backend, end_tokens, named, *(each if isinstance(each, str) else None for each in templates)
    )


def _named_ids(fields: Mapping[str, Any]) -> dict[str, int]:
    suffix = "_token_id"
    return {
        key.removesuffix(suffix): value for key, value in fields.items() if key.endswith(suffix)
    }


def _byte_level(vocabulary: dict[str, int], fields: Mapping[str, Any]) -> tokenizers.Tokenizer:
    name = fields.get("pre", "gpt-2")
    if name not in _SPLITS:
        raise ModelError(f"its pre-tokenizer is {name!r}; supported are {', '.join(_SPLITS)}")
    merges = [tuple(merge.split(" ", 1)) for merge in fields.get("merges", [])]
    model = models.BPE(vocabulary, merges, ignore_merges=name in _LLAMA3_NAMES)
    backend = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: dict[str, int], fields: Mapping[str, Any]) -> tokenizers.Tokenizer:
    merges = _merges_by_score(vocabulary, fields["scores"])
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SENTENCEPIECE_SPACE)]
    if fields.get("add_space_prefix", True):
        steps.append(normalizers.Prepend(SENTENCEPIECE_SPACE))
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.ByteFallback()
    return backend


def _merges_by_score(
    vocabulary: Mapping[str, int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scoring token."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
