"""The Python side of the native n-gram matcher: its texts, and one call for a whole batch."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from outrider.speculation.drafters.interface import DraftQuery, Proposal
from outrider.speculation.drafters.lookup.kernels.drafting import BALLOT_WORDS, TRUSTED_RUN
from outrider.speculation.drafters.lookup.kernels.layout import (
    BUCKET_SLOTS,
    EDIT_WINDOW,
    EVIDENCE_BITS,
    FIRST_POSITION,
    GAP,
    HEADER_WORDS,
    Evidence,
    LookupSource,
    TextHeader,
)
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.speculation.estimates.survival import Signals
from outrider.system.arrays import round_up

Tokens = Sequence[int] | NDArray[np.int32]

# A word for the token, and one bucket.
BYTES_PER_SLOT = 4 * (1 + BUCKET_SLOTS)
GROWTH = 1.25
SPARE_SLOTS = 256
_LINE_WORDS = 16

# A weight for each signal of `_signals`, fitted to the replies in tests/replay/traces.jsonl.
PRIOR = (-2.1, 1.7, 0.95, 0.85, -2.4, 0.9)


class IndexedText:
    """Tokens and their n-gram hash table in one native array, as `kernels/layout.py` describes.

    Its `address` changes when it grows. Whoever has the matcher append tokens adds to `length`.
    The `capacity` includes the room for draft tokens.
    """

    __slots__ = ("_searchable", "_words", "address", "capacity", "length")

    def __init__(self, tokens: Tokens = (), *, searchable: bool = True) -> None:
        self._searchable = searchable
        self._allocate(len(tokens))
        self.extend(tokens)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._words[FIRST_POSITION : FIRST_POSITION + self.length]

    @property
    def size_in_bytes(self) -> int:
        return self._words.nbytes

    def extend(self, tokens: Tokens) -> None:
        self.reserve(self.length + len(tokens))
        old_end = FIRST_POSITION + self.length
        self._words[old_end : old_end + len(tokens)] = tokens
        self.length += len(tokens)
        self._words[TextHeader.END] = FIRST_POSITION + self.length
        load_library().call("index_text", address=self.address, after=old_end)

    def reserve(self, capacity: int) -> None:
        """Make room by indexing the text anew, which comes to a constant time for each token."""
        if capacity > self.capacity:
            tokens, copies = self.tokens, self._words[TextHeader.LATEST_COPY : HEADER_WORDS]
            self._allocate(int(capacity * GROWTH))
            self._words[TextHeader.LATEST_COPY : HEADER_WORDS] = copies
            self.extend(tokens)

    def expect_copy_of_main_source(self) -> None:
        """Make the matcher assume that this text copies its main source from the first token."""
        cursor = (FIRST_POSITION, FIRST_POSITION, TRUSTED_RUN)
        self._words[TextHeader.TRUSTED_COPY : TextHeader.TRUSTED_COPY + len(cursor)] = cursor

    def _allocate(self, capacity: int) -> None:
        self.length, self.capacity = 0, capacity + SPARE_SLOTS
        table = round_up(FIRST_POSITION + self.capacity + EDIT_WINDOW, _LINE_WORDS)
        buckets = self.capacity if self._searchable else 1
        # Aligned, so that no bucket straddles two cache lines.
        words = np.zeros(table + buckets * BUCKET_SLOTS + _LINE_WORDS, np.int32)
        self._words = words[-words.ctypes.data // words.itemsize % _LINE_WORDS :]
        self._words[HEADER_WORDS:table] = GAP
        self._words[TextHeader.TABLE], self._words[TextHeader.BUCKETS] = table, buckets
        self.address: int = self._words.ctypes.data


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
