"""Which draft rows to buy: those that maximise `sum of survivals - rate * seconds`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.speculation.estimates.costs import Costs
from outrider.speculation.planning.fairness import Allowance


class Purchase(NamedTuple):
    """`profit` is the expected drafts kept, less the tokens that their time would have made."""

    lengths: list[int]
    profit: float


@dataclass(slots=True)
class Market:
    """The terms of one step. Each sequence has an entry for every request in the step.

    Attributes:
        rate: The tokens that a second is worth.
        rows: The rows that the step has anyway.
        plain_seconds: What those cost.
        one_length: Every request gets the same number of rows, as far as its guesses go.
    """

    costs: Costs
    rate: float
    rows: int
    plain_seconds: float
    spare_rows: int
    contexts: Sequence[int]
    allowances: Sequence[Allowance]
    one_length: bool
    min_survival: float = 0.0

    @property
    def patience(self) -> float:
        """The seconds that may be added to the step even if nobody gains by them."""
        return min(allowance.seconds for allowance in self.allowances) - self.plain_seconds

    def best(
        self, survivals: Sequence[Sequence[float]], drafting_seconds: float, fair: bool = True
    ) -> Purchase:
        """Every count of rows is tried, because past an edge of the staircase rows are cheap again.

        `drafting_seconds` are spent either way, and count only against the requests' allowances.
        """
        costs, rate, offers = self.costs, self.rate, self._offers(survivals)
        allowed = [allowance.seconds for allowance in self.allowances]
        without_drafts = costs.of_rows(self.rows)
        tokens = attention = best_profit = 0.0
        best_count = 0
        for count, (_, depth, owner) in enumerate(offers, start=1):
            survival = survivals[owner][depth]
            tokens += survival
            attention += costs.per_attended * self.contexts[owner]
            allowed[owner] += survival * self.allowances[owner].per_token
            seconds = costs.of_rows(self.rows + count) - without_drafts + attention
            profit = tokens - rate * seconds
            if profit <= best_profit or (self.one_length and _same_depth_follows(offers, count)):
                continue
            if not fair or self.plain_seconds + drafting_seconds + seconds <= min(allowed):
                best_profit, best_count = profit, count
        return Purchase(_lengths(offers[:best_count], len(survivals)), best_profit)

    def raise_rate_to_reach(self, survivals: Sequence[Sequence[float]]) -> None:
        """Value time at what these guesses could make of it, where that beats the running rate.

        Good guesses come in runs, so what this step leaves of one comes as cheaply in the next.
        """
        lengths, profit = self.best(survivals, 0.0, fair=False)
        seconds = self.seconds_for(lengths)
        tokens = len(survivals) + profit + self.rate * seconds
        self.rate = max(self.rate, tokens / (self.plain_seconds + seconds))

    def everything(self, survivals: Sequence[Sequence[float]]) -> list[int]:
        """As many rows as fit, whatever they cost."""
        return _lengths(self._offers(survivals), len(survivals))

    def seconds_for(self, lengths: Sequence[int]) -> float:
        """What these draft rows add to the step."""
        costs = self.costs
        attended = sum(n * context for n, context in zip(lengths, self.contexts, strict=True))
        rows = costs.of_rows(self.rows + sum(lengths)) - costs.of_rows(self.rows)
        return rows + costs.per_attended * attended

    def _offers(self, survivals: Sequence[Sequence[float]]) -> list[tuple[float, int, int]]:
        """(rank, depth, owner), best first. Survivals only fall, so an owner's come in order."""
        toll = self.rate * self.costs.per_attended
        offers = [
            (0.0 if self.one_length else toll * self.contexts[owner] - survival, depth, owner)
            for owner, own in enumerate(survivals)
            for depth, survival in enumerate(own)
            if survival >= self.min_survival
        ]
        offers.sort()
        return offers[: self.spare_rows]


def _same_depth_follows(offers: Sequence[tuple[float, int, int]], count: int) -> bool:
    return count < len(offers) and offers[count][1] == offers[count - 1][1]


def _lengths(offers: Sequence[tuple[float, int, int]], owners: int) -> list[int]:
    lengths = [0] * owners
    for _, _, owner in offers:
        lengths[owner] += 1
    return lengths
