"""Which drafted rows are worth verifying."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from outrider.speculation.drafters.interface import Draft


class Policy(Protocol):
    @property
    def max_draft_tokens(self) -> int: ...

    def min_survival(self, row: int) -> float:
        """How likely a draft must be to earn this row of a step, counting from zero."""

    def give_up_below(self, rows_taken: int) -> float:
        """How likely a draft must be to earn another pass of a draft model."""


@dataclass(frozen=True)
class FixedPolicy:
    max_draft_tokens: int

    def min_survival(self, row: int) -> float:
        return 0.0

    def give_up_below(self, rows_taken: int) -> float:
        return 0.0


@dataclass(frozen=True)
class AutoPolicy:
    """The first `cheap_rows` rows ride on the weights' one trip from memory. Later ones cost."""

    max_draft_tokens: int
    cheap_rows: int

    def min_survival(self, row: int) -> float:
        if row < self.cheap_rows:
            return 0.1
        return 0.4 if row < 4 * self.cheap_rows else 0.8

    def give_up_below(self, rows_taken: int) -> float:
        # The next guess must repay its pass as well as its row.
        return min(self.min_survival(rows_taken) + 0.35, 0.9)


def keep_best_rows(
    policy: Policy, drafts: Sequence[Draft], rows_taken: int, max_rows: int
) -> list[Draft]:
    """Hand out a step's spare rows to the likeliest guesses of all requests."""
    bids = sorted(
        (-survival, depth, owner)
        for owner, draft in enumerate(drafts)
        for depth, survival in enumerate(draft.survivals)
    )
    lengths: Counter[int] = Counter()
    for row, (negated, _, owner) in zip(range(rows_taken, max_rows), bids, strict=False):
        if -negated < policy.min_survival(row):
            break
        lengths[owner] += 1
    return [draft.cut(lengths[owner]) for owner, draft in enumerate(drafts)]
