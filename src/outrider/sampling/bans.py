"""Tokens that a request has ruled out, always or after certain others."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from outrider.core.arrays import FloatArray
from outrider.core.options import Options


class Bans:
    def __init__(self, options: Options) -> None:
        allowed = options.allowed_tokens
        self._allowed = None if allowed is None else np.array(allowed, np.int64)
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in options.banned_sequences:
            self._banned_after[tuple(beginning)].append(last)
        self._lengths = {len(beginning) for beginning in self._banned_after}

    @staticmethod
    def wanted(options: Options) -> bool:
        return options.allowed_tokens is not None or bool(options.banned_sequences)

    def apply(self, logits: FloatArray, reply: Sequence[int]) -> None:
        """Change `logits` in place."""
        if self._allowed is not None:
            kept = logits[self._allowed]
            logits[:] = -np.inf
            logits[self._allowed] = kept
        for length in self._lengths:
            ending = tuple(reply[max(len(reply) - length, 0) :])
            logits[self._banned_after.get(ending, [])] = -np.inf
