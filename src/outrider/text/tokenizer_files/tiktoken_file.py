"""Reads Kimi's tiktoken.model, in which each line has a token in base64, and its rank."""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path

from outrider.api.errors import ModelError
from outrider.system.files import read_text
from outrider.text.tokenizer import BYTE_BY_CHARACTER

_CHARACTER_BY_BYTE = {byte: character for character, byte in BYTE_BY_CHARACTER.items()}
_LONGEST_TOKEN = 1024  # Finding a token's merges takes the square of its length.


def read_ranks(path: Path) -> dict[str, int]:
    """Return the vocabulary, spelled as byte-level BPE spells it. A token's rank is its id."""
    ranks: dict[str, int] = {}
    for number, line in enumerate(read_text(path, ModelError).split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = b64decode(encoded, validate=True).decode("latin-1")
            is_valid = 0 < len(token) <= _LONGEST_TOKEN and int(rank) == len(ranks)
        except ValueError:
            is_valid = False
        if not is_valid or (token := token.translate(_CHARACTER_BY_BYTE)) in ranks:
            raise ModelError(
                f"{path}, line {number}: {line[:80]!r} is not a new token in base64, "
                f"with the rank {len(ranks)}"
            )
        ranks[token] = len(ranks)
    if sum(len(token) == 1 for token in ranks) < 256:
        raise ModelError(f"{path} lacks a token for some of the 256 bytes")
    return ranks


def merges_by_rank(ranks: Mapping[str, int]) -> list[str]:
    """Return merges that, like tiktoken, join the pair that makes the token of lowest rank."""
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
