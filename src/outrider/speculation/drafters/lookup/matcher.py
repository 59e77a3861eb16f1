"""Calls the native n-gram matcher once for a whole batch, and reads its proposals."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache

from outrider.speculation.drafters.interface import DraftQuery, Proposal
from outrider.speculation.drafters.lookup.kernels.ballot import BALLOT_WORDS
from outrider.speculation.drafters.lookup.kernels.layout import (
    EVIDENCE_BITS,
    Evidence,
    LookupSource,
)
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.speculation.drafters.lookup.text import IndexedText
from outrider.speculation.estimates.survival import Signals

# A weight for each signal of `_signals`, fitted to the replies in tests/replay/traces.jsonl.
PRIOR = (-2.1, 1.7, 0.95, 0.85, -2.4, 0.9)


def pack_query(
    query: DraftQuery, text: IndexedText, new: Sequence[int], *sources: IndexedText
) -> list[int]:
    """Lay out a `LookupQuery` that appends `new` to the text and drafts from the three `sources`.

    The text already counts the new tokens as its own, so the query must then be run.
    """
    drafted, limit = query.drafted, query.limit
    needed = text.length + len(new) + len(drafted) + limit
    if needed > text.capacity:
        text.reserve(needed)
    text.length += len(new)
    main, quoted, replies = sources
    addresses = text.address, main.address, quoted.address, replies.address
    return [*addresses, limit, len(new), len(drafted), *new, *drafted]


class Matcher:
    def __init__(self) -> None:
        self._answer_all = load_library().builtin("answer_all")
        self._scratch = array("q", [0]) * BALLOT_WORDS
        self._answers = array("i")

    def match(self, packed: "array[int]", count: int, total_limit: int) -> "array[int]":
        """Run `count` packed queries. The next call overwrites the answers that this returns."""
        if len(self._answers) < count + 2 * total_limit:
            self._answers = array("i", [0]) * (count + 2 * total_limit)
        answers, scratch = self._answers.buffer_info()[0], self._scratch.buffer_info()[0]
        self._answer_all(packed.buffer_info()[0], count, answers, scratch)
        return self._answers

    def propose(self, queries: list[DraftQuery], packed: list[int]) -> list[Proposal]:
        answers = self.match(array("q", packed), len(queries), sum([q.limit for q in queries]))
        proposals, start = [], 1
        for query in queries:
            count, middle = answers[start - 1], start + query.limit
            signals = list(map(_signals, answers[middle : middle + count]))
            proposals.append(Proposal(answers[start : start + count].tolist(), signals))
            start = middle + query.limit + 1
        return proposals


@lru_cache(maxsize=4096)
def _signals(evidence: int) -> Signals:
    """Turn the matcher's `Evidence` for a token into the signals that the calibrator weighs."""
    matched, votes, voters, source, resumed = (
        evidence >> shift & (1 << EVIDENCE_BITS) - 1 for shift in Evidence
    )
    # Where a match comes from matters until it is long enough to speak for itself.
    shortness = 2 / (2 + matched)
    return (
        1.0,
        math.log1p(matched),
        math.log(votes / voters),
        math.log(votes),
        shortness * (source == LookupSource.REPLIES),
        shortness * resumed,
    )
