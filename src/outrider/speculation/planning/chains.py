"""Chooses how many passes a chain has. It cannot stop once it is queued, so all are paid for."""

from collections.abc import Mapping
from itertools import accumulate, zip_longest
from typing import NamedTuple

from outrider.speculation.planning.drafting import Queries
from outrider.speculation.step import ScheduledSequence

_Survivals = Mapping[ScheduledSequence, list[float]]


class ChainPrice(NamedTuple):
    """The tokens that the time of the `first` pass is worth, and that of each `later` one."""

    first: float
    later: float

    def of(self, passes: int) -> float:
        return self.first + (passes - 1) * self.later

    def best_passes(self, queries: Queries, now: _Survivals, hoped: _Survivals) -> int:
        """Return the passes that gain most by raising survivals to `hoped`, or 0 if none pay."""
        tokens: list[float] = []
        for each, query in queries.items():
            before = now[each] + [0.0] * len(hoped[each])
            gains = [new - old for new, old in zip(hoped[each], before, strict=False)]
            # The first pass also checks the expected tokens.
            checked = query.depth + len(query.expected) + 1
            by_pass = sum(gains[query.depth : checked]), *gains[checked:]
            tokens = list(map(sum, zip_longest(tokens, by_pass, fillvalue=0.0)))
        net = [total - self.of(passes) for passes, total in enumerate(accumulate(tokens), start=1)]
        best = max(net, default=0.0)
        return net.index(best) + 1 if best > 0 else 0
