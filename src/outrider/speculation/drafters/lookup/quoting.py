"""Text inside a JSON string has its newlines and quotes escaped, and so has other tokens."""

import json
from collections.abc import Callable, Sequence

from outrider.speculation.drafters.interface import Subject

MOST_QUOTED_TOKENS_PER_TOKEN = 2
# How far back from an escape the string's opening quote is sought.
_RECENT_TOKENS = 128


class Quoter:
    """
    Attributes:
        backslashes: The tokens that hold one. Only they can show that a reply is quoting.
    """

    def __init__(self, pieces: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self._pieces = pieces
        self._encode = encode
        self.backslashes = frozenset(token for token, piece in enumerate(pieces) if b"\\" in piece)

    def is_quoting(self, subject: Subject) -> bool:
        """Whether the end of the reply has a backslash after a double quote."""
        start = max(subject.prompt_length, len(subject.tokens) - _RECENT_TOKENS)
        return b"\\" in self._spell(subject.tokens[start:]).partition(b'"')[2]

    def quoted_prompt(self, subject: Subject) -> list[int]:
        prompt = self._spell(subject.tokens[: subject.prompt_length]).decode(errors="replace")
        tokens = self._encode(json.dumps(prompt, ensure_ascii=False))
        return tokens[-MOST_QUOTED_TOKENS_PER_TOKEN * subject.prompt_length :]

    def _spell(self, tokens: Sequence[int]) -> bytes:
        # A model's vocabulary may be padded beyond its tokenizer's.
        known = len(self._pieces)
        return b"".join([self._pieces[token] for token in tokens if token < known])
