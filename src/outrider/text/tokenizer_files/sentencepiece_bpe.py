"""SentencePiece's BPE, rebuilt from its tokens and their scores or merges."""

from collections.abc import Mapping
from typing import Literal

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from outrider.text.pieces import SENTENCEPIECE_SPACE

# Added tokens cut a text into parts. "legacy" puts a space before each. The library's own schemes
# put one only where there is none: before every part, before the first, or nowhere.
SpacePrefix = Literal["legacy", "always", "first", "never"]


def build_backend(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], prefix: SpacePrefix
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if prefix == "legacy":
        backend.normalizer = normalizers.Sequence(
            [
                normalizers.Replace(" ", SENTENCEPIECE_SPACE),
                normalizers.Prepend(SENTENCEPIECE_SPACE),
            ]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    backend.decoder = decoders.ByteFallback()
    return backend


def merges_from_scores(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return merges that, like SentencePiece, join the pair that makes the best-scoring token.

    `scores` has the learned tokens, in order of id. Only those can be made by merging.
    """

    def rank(token: str) -> tuple[float, bool]:
        # Where a file has lost the scores, ids give their order, but runs of spaces come last.
        return -scores[token], not token.strip(SENTENCEPIECE_SPACE)

    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=rank)
        for cut in range(len(token) - 1, 0, -1)  # Among equals, the leftmost grows first.
        if token[:cut] in scores and token[cut:] in scores
    ]
