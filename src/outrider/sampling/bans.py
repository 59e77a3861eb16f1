"""Bans and biases on tokens, always or after certain others. A request's choices share them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from outrider.backends.row_sampling import Bias
from outrider.sampling.words import BannedWords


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
            beginning: Bias(np.fromiter(own, np.int64), np.fromiter(own.values(), np.float32))
            for beginning, own in lasts.items()
        }
        self._lengths = sorted(set(map(len, lasts)))

    def __bool__(self) -> bool:
        return bool(self.biases or self.never_first)

    def after(self, prompt: Sequence[int], reply: Sequence[int]) -> Iterator[Bias]:
        """Yield the biases on the token that follows this text."""
        if self.never_first and not reply:
            yield Bias(np.array(self.never_first, np.int64))
        longest = max(self._lengths, default=0)
        text = (*prompt[-longest:], *reply[-longest:]) if longest else ()
        for length in self._lengths:
            if length <= len(text) and (bias := self._after.get(text[len(text) - length :])):
                yield bias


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
        self.allowed_tokens = None if allowed is None else np.fromiter(set(allowed), np.int64)
        self._banned = SequenceBiases(dict.fromkeys(map(tuple, banned), -math.inf))
        self._words, self._model = words, model

    def biases(
        self, prompt: Sequence[int], reply: Sequence[int], pieces: Sequence[bytes]
    ) -> Iterator[Bias]:
        """Yield the biases on the token that follows this text. `pieces` are the tokens' bytes."""
        yield from self._banned.after((), reply)
        if self._words:
            yield from self._words.after(reply, pieces)
        yield from self._model.after(prompt, reply)
