"""Tokens that a call has ruled out, always or after certain others. Its replies share one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from outrider.core.arrays import FloatArray


class Bans:
    def __init__(self, allowed: Iterable[int] | None, banned: Iterable[Sequence[int]]) -> None:
        """Only `allowed` tokens are chosen, and no `banned` run of tokens is completed."""
        self._allowed = None if allowed is None else np.fromiter(set(allowed), np.int64)
        lasts = defaultdict(set)
        for *beginning, last in banned:
            lasts[tuple(beginning)].add(last)
        self._banned_after = {run: np.fromiter(own, np.int64) for run, own in lasts.items()}
        self._lengths = set(map(len, lasts))

    def apply(self, logits: FloatArray, reply: Sequence[int]) -> None:
        """Change `logits` in place."""
        if self._allowed is not None:
            kept = logits[self._allowed]
            logits[:] = -np.inf
            logits[self._allowed] = kept
        for length in self._lengths:
            ending = tuple(reply[max(len(reply) - length, 0) :])
            if (banned := self._banned_after.get(ending)) is not None:
                logits[banned] = -np.inf
