"""The interface that every drafter implements: it gets queries, and returns proposals."""

import operator
import sys
from collections import abc
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

from outrider.sequence.sequence import Sequence
from outrider.speculation.estimates.survival import Signals


@dataclass(slots=True)
class DraftQuery:
    """Asks for up to `limit` tokens that follow the sequence's tokens and then `drafted`.

    Attributes:
        drafted: This step's draft tokens so far, from any drafter. They may never be committed.
        expected: What other drafters say comes next, shorter than `limit`. A drafter that `checks`
            runs it in the same forward pass, and so proposes several tokens.
        probe: The query only tests the drafter, so a rough answer will do if it is much cheaper.
        work: What the drafter's `work` returned for this query.
    """

    sequence: Sequence
    drafted: abc.Sequence[int]
    limit: int
    expected: abc.Sequence[int] = ()
    probe: bool = False
    work: int = 0

    @property
    def depth(self) -> int:
        return len(self.drafted)


@dataclass(slots=True)
class Proposal:
    """A drafter's tokens for one query, each with its evidence, given the tokens before it.

    A drafter gives `tokens` and `signals`. `TrackedDrafter.score` adds the rest: each token's
    chance of acceptance, the drafter's name, and the draft tokens that the proposal `follows`.
    """

    tokens: list[int] = field(default_factory=list)
    signals: list[Signals] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    drafter: str = ""
    follows: abc.Sequence[int] = ()


class Proposer(Protocol):
    """A drafter. It only proposes: a wrong or broken one costs time, and never changes a reply.

    It may be asked several times in a step or not at all, so it keeps its own place in each
    sequence and catches up.

    Attributes:
        prior: A weight for each signal. Until outcomes teach better, the weighted sum of a token's
            signals is taken for the log-odds that it is accepted. The first signal is always 1,
            and the others should stay within a few units of 0.
        reach: About how many tokens one proposal holds.
        free: It costs so little that it is always asked, and its cost is not learned.
        horizon: It drafts no further than this past the committed tokens.
        checks: It makes use of a query's `expected` tokens.
    """

    name: str
    prior: Signals
    reach: int
    free: bool
    horizon: int = sys.maxsize
    checks: bool = False

    def work(self, query: DraftQuery) -> int:
        """Return the rows, or other units of time, that the query would take. 0 declines it."""

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        """Return a proposal, perhaps empty, for each query. No two queries share a sequence."""

    def release(self, sequence: Sequence) -> None:
        """Drop whatever is kept for a sequence, if anything. It may be asked about again later."""


def common_length(left: abc.Iterable[int], right: abc.Iterable[int]) -> int:
    """Count the tokens at the start of two texts that are the same."""
    return sum(takewhile(bool, map(operator.eq, left, right)))
