"""Weighs the tokens that draft rows are expected to bring against the time that they add.

The best rows are those that maximise `sum of their survivals - tokens_per_second * their seconds`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.speculation.estimates.costs import Costs
from outrider.speculation.planning.fairness import Allowance

# For each sequence in the step, the survival of each of its draft tokens.
Survivals = Sequence[Sequence[float]]
# A draft token that could get a row: its rank, lowest first, its depth, and its sequence's index.
_Candidate = tuple[float, int, int]
# Reading a layer's keys and values again, from the processor's cache, takes this share of the time.
_SECOND_READ = 0.5


class RowChoice(NamedTuple):
    """How many drafts each sequence verifies, and the tokens that gains, net of their time."""

    lengths: list[int]
    net_tokens: float


@dataclass(slots=True)
class Tradeoff:
    """The costs of one step. `contexts` and `allowances` have an entry for each sequence.

    Attributes:
        tokens_per_second: What a second would yield if it were spent on later steps instead.
        plain_rows, plain_seconds: The step's rows without any drafts, and their time.
        one_length: Every sequence gets the same number of rows, as far as its drafts go.
    """

    costs: Costs
    tokens_per_second: float
    plain_rows: int
    plain_seconds: float
    spare_rows: int
    contexts: Sequence[int]
    allowances: Sequence[Allowance]
    one_length: bool
    min_survival: float = 0.0

    @property
    def slack_seconds(self) -> float:
        """Return the time that may fairly be added to the step, even if nobody gains by it."""
        return min(allowance.seconds for allowance in self.allowances) - self.plain_seconds

    @property
    def tokens_per_leaf(self) -> float:
        """Return what a further row would lose, once each sequence has one draft token."""
        rows = self.plain_rows + len(self.contexts)
        return (
            self.tokens_per_second * (self.costs.of_rows(rows + 2) - self.costs.of_rows(rows)) / 2
        )

    def handicap_of_leaf(self, context: int) -> float:
        """Return the tokens that a leaf loses beyond a row of the chain, by attending alone."""
        return self.tokens_per_second * _SECOND_READ * self.costs.per_context * context

    def best(self, survivals: Survivals, drafting_seconds: float, fair: bool = True) -> RowChoice:
        """Choose the draft rows that gain the most.

        Every count of rows is tried, because cost rises in steps: just past one, rows are cheap.
        `drafting_seconds` are spent either way, and count only against the allowances.
        """
        costs, rate, candidates = self.costs, self.tokens_per_second, self._candidates(survivals)
        allowed = [allowance.seconds for allowance in self.allowances]
        without_drafts = costs.of_rows(self.plain_rows)
        tokens = attention = best_net = 0.0
        best_count, per_attended = 0, costs.per_attended
        for count, (_, depth, index) in enumerate(candidates, start=1):
            survival = survivals[index][depth]
            tokens += survival
            attention += per_attended * self.contexts[index]
            allowed[index] += survival * self.allowances[index].per_token
            seconds = costs.of_rows(self.plain_rows + count) - without_drafts + attention
            net = tokens - rate * seconds
            if net <= best_net or (self.one_length and _same_depth_follows(candidates, count)):
                continue
            if not fair or self.plain_seconds + drafting_seconds + seconds <= min(allowed):
                best_net, best_count = net, count
        return RowChoice(_lengths(candidates[:best_count], len(survivals)), best_net)

    def raise_value_of_time(self, survivals: Survivals) -> None:
        """Raise `tokens_per_second` to the speed that these drafts could reach, if it is higher.

        Good drafts come in runs, so what this step leaves of one comes as cheaply in the next.
        """
        lengths, net_tokens = self.best(survivals, 0.0, fair=False)
        rate, seconds = self.tokens_per_second, self.seconds_for(lengths)
        tokens = len(survivals) + net_tokens + rate * seconds
        self.tokens_per_second = max(rate, tokens / (self.plain_seconds + seconds))

    def all_that_fit(self, survivals: Survivals) -> list[int]:
        """Return the lengths that fill the spare rows, whatever they cost."""
        return _lengths(self._candidates(survivals), len(survivals))

    def seconds_for(self, lengths: Sequence[int]) -> float:
        """Return the time that these draft rows add to the step."""
        costs = self.costs
        attended = sum(n * context for n, context in zip(lengths, self.contexts, strict=True))
        rows = costs.of_rows(self.plain_rows + sum(lengths)) - costs.of_rows(self.plain_rows)
        return rows + costs.per_attended * attended

    def _candidates(self, survivals: Survivals) -> list[_Candidate]:
        """Rank the draft tokens by survival, less the tokens lost to each row's attention.

        Survivals only fall with depth, so each sequence's come in order.
        """
        lost_each = self.tokens_per_second * self.costs.per_attended
        candidates = [
            (0.0 if self.one_length else lost_each * self.contexts[index] - survival, depth, index)
            for index, own in enumerate(survivals)
            for depth, survival in enumerate(own)
            if survival >= self.min_survival
        ]
        candidates.sort()
        return candidates[: self.spare_rows]


def _same_depth_follows(candidates: Sequence[_Candidate], count: int) -> bool:
    return count < len(candidates) and candidates[count][1] == candidates[count - 1][1]


def _lengths(candidates: Sequence[_Candidate], sequences: int) -> list[int]:
    lengths = [0] * sequences
    for _, _, index in candidates:
        lengths[index] += 1
    return lengths
