"""The DRY sampler ("don't repeat yourself"): it penalizes tokens that would extend a repetition."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from outrider.api.params import MAX_BREAKER_BYTES, SamplingParams
from outrider.backends.row_sampling import Bias, TokenArray

# As in llama.cpp, a penalty stops growing where its power would overflow a float32.
_LARGEST_LOG = 88.7228391
_UNKNOWN, _ORDINARY, _BREAKER = range(3)
_LARGEST_PENALTY = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Repeats:
    """Says how the end of a text repeats earlier parts of it. Drafts and choices share it.

    Attributes:
        kinds: Whether each token of the vocabulary is a breaker, once that has been looked up.
        window: The last tokens, in which repetitions are looked for.
        matches: For each of them, how many tokens just before it equal the last ones of the text.
        unbroken: The number of tokens since the last sequence breaker.
        tail: The text's last bytes, in which a breaker may have begun.
    """

    params: SamplingParams
    breakers: re.Pattern[bytes]
    kinds: NDArray[np.int8]
    window: TokenArray
    matches: TokenArray
    unbroken: int = 0
    tail: bytes = b""

    @classmethod
    def of(cls, prompt: Sequence[int], params: SamplingParams, pieces: Sequence[bytes]) -> Self:
        texts = (each.encode(errors="replace") for each in params.dry_sequence_breakers)
        pattern = b"|".join(re.escape(text[:MAX_BREAKER_BYTES]) for text in texts if text)
        breakers, window = re.compile(pattern or b"(?!)"), prompt[_window_of(params)]
        unbroken, tail = 0, b""
        for token in window:
            unbroken, tail = _after_piece(breakers, unbroken, tail, pieces[token])
        matches = np.array(_suffix_matches(window), np.int64)
        kinds = np.full(len(pieces), _UNKNOWN, np.int8)
        return cls(params, breakers, kinds, np.array(window, np.int64), matches, unbroken, tail)

    def after(self, tokens: Iterable[int], pieces: Sequence[bytes]) -> Self:
        window, matches, unbroken, tail = self.window, self.matches, self.unbroken, self.tail
        kept = _window_of(self.params)
        for token in tokens:
            matches = np.append(0, np.where(window == token, matches + 1, 0))[kept]
            window = np.append(window, token)[kept]
            unbroken, tail = _after_piece(self.breakers, unbroken, tail, pieces[token])
        return replace(self, window=window, matches=matches, unbroken=unbroken, tail=tail)

    def bias(self, pieces: Sequence[bytes]) -> Bias:
        """Return the next token's penalties. A token that is itself a breaker has none."""
        params = self.params
        inside = np.arange(len(self.window))  # A match cannot reach back beyond the window.
        lengths = np.minimum(np.minimum(self.matches, inside), self.unbroken)
        repeating = np.flatnonzero(lengths[1:] >= params.dry_allowed_length) + 1
        longest = np.full(len(pieces), -1)
        np.maximum.at(longest, self.window[repeating], lengths[repeating])
        tokens = np.flatnonzero(longest >= 0)
        for token in tokens[self.kinds[tokens] == _UNKNOWN].tolist():
            self.kinds[token] = _BREAKER if self.breakers.search(pieces[token]) else _ORDINARY
        tokens = tokens[self.kinds[tokens] == _ORDINARY]
        excess = longest[tokens] - params.dry_allowed_length
        if params.dry_base > 1:
            excess = np.minimum(excess, int(_LARGEST_LOG / math.log(params.dry_base)))
        penalties = params.dry_multiplier * float(params.dry_base) ** excess
        return Bias(tokens, -np.minimum(penalties, _LARGEST_PENALTY).astype(np.float32))


def _window_of(params: SamplingParams) -> slice:
    return slice(None if params.dry_penalty_last_n < 0 else -params.dry_penalty_last_n, None)


def _after_piece(
    breakers: re.Pattern[bytes], unbroken: int, tail: bytes, piece: bytes
) -> tuple[int, bytes]:
    """Return `unbroken` and `tail` after one more token. A tail never holds a whole breaker."""
    text, start = tail + piece, 0
    while found := breakers.search(text, start):
        start = found.start() + 1
    return 0 if start else unbroken + 1, text[start:][-MAX_BREAKER_BYTES:]


def _suffix_matches(tokens: Sequence[int]) -> list[int]:
    """Return `Repeats.matches` in linear time, by the Z algorithm on the reversed text."""
    backwards, count = tokens[::-1], len(tokens)
    lengths, low, high = [0] * (count + 1), 0, 0
    for start in range(1, count):
        length = min(high - start, lengths[start - low]) if start < high else 0
        while start + length < count and backwards[length] == backwards[start + length]:
            length += 1
        lengths[start] = length
        if start + length > high:
            low, high = start, start + length
    return lengths[:0:-1]
