"""Tokens that are ruled out or biased, always or after certain others. Replies share these."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from outrider.sampling.words import BannedWords
from outrider.system.arrays import FloatArray


class SequenceBiases:
    def __init__(
        self, biases: Mapping[tuple[int, ...], float] | None = None, never_first: Sequence[int] = ()
    ) -> None:
        """Each bias goes to the last token of its run, where the text ends with the run's others.

        No reply begins with one of the tokens in `never_first`.
        """
        self.biases, self.never_first = dict(biases or {}), list(never_first)
        lasts = defaultdict[tuple[int, ...], dict[int, float]](dict)
        for run, bias in self.biases.items():
            lasts[run[:-1]][run[-1]] = bias
        self._after = {
            beginning: (np.fromiter(own, np.int64), np.fromiter(own.values(), np.float32))
            for beginning, own in lasts.items()
        }
        self._lengths = sorted(set(map(len, lasts)))

    def __bool__(self) -> bool:
        return bool(self.biases or self.never_first)

    def apply(self, logits: FloatArray, prompt: Sequence[int], reply: Sequence[int]) -> None:
        """Change `logits` in place."""
        if not reply:
            logits[self.never_first] = -np.inf
        longest = max(self._lengths, default=0)
        text = (*prompt[-longest:], *reply[-longest:]) if longest else ()
        for length in self._lengths:
            if length <= len(text) and (found := self._after.get(text[len(text) - length :])):
                tokens, biases = found
                logits[tokens] += biases


class Bans:
    def __init__(
        self,
        allowed: Iterable[int] | None,
        banned: Iterable[Sequence[int]],
        words: BannedWords | None,
        model: SequenceBiases,
    ) -> None:
        """Only `allowed` tokens are chosen, and no reply holds a `banned` run of tokens.

        The runs of the `model` may begin in the prompt, as they may in transformers.
        """
        self._allowed = None if allowed is None else np.fromiter(set(allowed), np.int64)
        self._banned = SequenceBiases(dict.fromkeys(map(tuple, banned), -math.inf))
        self._words, self._model = words, model

    def apply(
        self,
        logits: FloatArray,
        prompt: Sequence[int],
        reply: Sequence[int],
        pieces: Sequence[bytes],
    ) -> None:
        """Change `logits` in place. `pieces` are the bytes of each token."""
        if self._allowed is not None:
            kept = logits[self._allowed]
            logits[:] = -np.inf
            logits[self._allowed] = kept
        self._banned.apply(logits, (), reply)
        if self._words:
            self._words.apply(logits, reply, pieces)
        self._model.apply(logits, prompt, reply)
