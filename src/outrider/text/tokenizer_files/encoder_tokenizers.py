"""Builds the tokenizers of encoders: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from collections.abc import Mapping, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from outrider.text.tokenizer import SENTENCEPIECE_SPACE


def wordpiece_backend(
    vocabulary: Mapping[str, int],
    unknown: str,
    lowercase: bool,
    strip_accents: bool | None,
    split_chinese: bool = True,
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(dict(vocabulary), unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents, handle_chinese_chars=split_chinese
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def unigram_backend(
    scored: Sequence[tuple[str, float]], unknown: int, character_map: bytes, collapse_spaces: bool
) -> tokenizers.Tokenizer:
    """Build SentencePiece's Unigram, whose normalization is a compiled `character_map`."""
    backend = tokenizers.Tokenizer(models.Unigram(list(scored), unknown))
    steps = [normalizers.Precompiled(character_map)] if character_map else []
    spaces = [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()] * collapse_spaces
    backend.normalizer = normalizers.Sequence([*steps, *spaces])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SENTENCEPIECE_SPACE)
    backend.decoder = decoders.Metaspace(SENTENCEPIECE_SPACE)
    return backend


def set_pair_template(
    backend: tokenizers.Tokenizer, start: int, separator: int, like_roberta: bool
) -> None:
    """Frame texts as an encoder does. RoBERTa doubles the separator, and has one token type."""
    second = "SEP $B SEP" if like_roberta else "$B:1 SEP:1"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="CLS $A SEP",
        pair=f"CLS $A SEP {second}",
        special_tokens=[("CLS", start), ("SEP", separator)],
    )
