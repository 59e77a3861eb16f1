"""Keeps words out of a reply, whichever tokens would spell them.

A word counts where it is no part of a longer one, so banning "cat" leaves " category" alone.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate

import numpy as np

from outrider.backends.row_sampling import Bias

# Thai, Chinese and Japanese put no spaces between words, so theirs may end at any character.
_LETTER = r"[^\W_\u0e00-\u0e7f\u2e80-\ua4cf]"
_TWO_LETTERS = re.compile(_LETTER * 2)
_WORD_OR_SIGN = re.compile(f"{_LETTER}+|.", re.DOTALL)
_CHARACTER_BYTES = 4


def _run_together(left: bytes, right: bytes) -> bool:
    last = left[-_CHARACTER_BYTES:].decode(errors="replace")[-1:]
    first = right[:_CHARACTER_BYTES].decode(errors="replace")[:1]
    return bool(_TWO_LETTERS.match(last + first))


class BannedWords:
    """`completions` maps each beginning of a word, the empty one too, to the tokens that end it."""

    def __init__(self, completions: dict[bytes, set[int]]) -> None:
        self._completions = {
            beginning: np.fromiter(tokens, np.int64) for beginning, tokens in completions.items()
        }
        self._lengths = sorted(set(map(len, completions)))

    def after(self, reply: Sequence[int], pieces: Sequence[bytes]) -> Iterator[Bias]:
        """Yield bans on the tokens that would complete a word after this reply."""
        reach = max(self._lengths, default=0) + _CHARACTER_BYTES
        text = b"".join([pieces[token] for token in reply[-reach:]])[-reach:]
        for length in self._lengths:
            if (start := len(text) - length) < 0:
                break
            tokens = self._completions.get(text[start:])
            # A token that holds all of a word is banned whatever comes before it.
            if tokens is not None and not _run_together(text[:start], text[start:]):
                yield Bias(tokens)


class Spellings:
    """Finds the tokens of a vocabulary that would complete a word."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces

    def ban(self, words: Iterable[str]) -> BannedWords:
        completions, beginning_with = defaultdict[bytes, set[int]](set), cache(self._beginning_with)
        for word in {each.encode(errors="replace") for each in words}:
            # All that matters of the word's last character, which may begin before the cut.
            ending = b"a" if _run_together(word, b"a") else b""
            for cut in range(max(0, len(word) - self._longest), len(word)):
                if tokens := beginning_with(word[cut:], ending, cut == 0):
                    completions[word[:cut]].update(tokens)
        return BannedWords(completions)

    def _beginning_with(self, rest: bytes, ending: bytes, also_inside: bool) -> list[int]:
        """Return the tokens that spell `rest`, and then no more letters of the same word."""
        tokens, tails = [], self._tails
        for index in range(bisect_left(tails, (rest,)), len(tails)):
            tail, offset, token = tails[index]
            if not tail.startswith(rest):
                break
            if (also_inside or not offset) and not _run_together(ending, tail[len(rest) :]):
                tokens.append(token)
        return tokens

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._pieces))

    @cached_property
    def _tails(self) -> list[tuple[bytes, int, int]]:
        """List each token's bytes from each offset at which a word may begin, in sorted order."""
        tails = []
        for token, piece in enumerate(self._pieces):
            parts = _WORD_OR_SIGN.findall(piece.decode(errors="surrogateescape"))[:-1]
            lengths = (len(part.encode(errors="surrogateescape")) for part in parts)
            tails += [(piece[at:], at, token) for at in accumulate(lengths, initial=0)]
        return sorted(tails)
