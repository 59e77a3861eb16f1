"""Decides whether asking a costly drafter is expected to save more time than it takes."""

from collections.abc import Iterable

from outrider.speculation.drafters.interface import DraftQuery
from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.planning.chains import ChainPrice
from outrider.speculation.planning.drafting import Queries, in_full, with_passes
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.tradeoff import Tradeoff
from outrider.speculation.step import Reason, ScheduledSequence, Step
from outrider.speculation.tracked_drafter import TrackedDrafter, load_of

# A drafter that takes this share of a step is asked without looking at the odds.
_NEGLIGIBLE = 0.003
# A proposal must be expected to repay this many times its cost, since estimates err.
_MARGIN = 1.15
# One proposal may not pay while several would, because cost rises in steps with the rows.
_PROPOSALS_AHEAD = (1, 3)
# To ask for a second chain in a step, the device must also stand idle while that is planned.
_MARGIN_FOR_ANOTHER_CHAIN = 2.0
# Of another drafter's errors, a second opinion mends this share of what it would get right alone.
_SECOND_OPINION = 0.8
# A draft model that keeps up reads the last accepted draft token and the target's own token.
_ROUTINE_ROWS = 2


class Valuation:
    """Compares one step's best plan with a drafter's usual proposal to the best plan without it."""

    def __init__(self, step: Step, tradeoff: Tradeoff, pace: Pace) -> None:
        self._step, self._tradeoff, self._pace = step, tradeoff, pace
        self._asked: set[TrackedDrafter] = set()

    def worth_asking(self, drafter: TrackedDrafter, queries: Queries) -> Queries:
        """Keep the queries that pay, catching up included, and give the others a `reason`."""
        seconds = drafter.costs.seconds(load_of(queries.values()))
        if seconds < _NEGLIGIBLE * self._tradeoff.plain_seconds:
            return in_full(drafter, queries)
        paying, saving = self._expected_saving(drafter, queries)
        ready = self._worth_catching_up(drafter, paying, saving) if paying else {}
        if ready and len(ready) < len(paying):
            ready, _ = self._expected_saving(drafter, ready)
        for query in ready.values():
            drafter.history(query.sequence).ledger.note_asked()
            self._step.one_off_seconds += _catch_up_seconds(drafter, query)
            self._asked.add(drafter)
        return ready

    def _expected_saving(self, drafter: TrackedDrafter, queries: Queries) -> tuple[Queries, float]:
        """Return the queries whose tokens would be verified, and the seconds that would save."""
        chains = drafter.batch_drafter.chains(queries.values())
        wanted, saving = (self._saving_of_a_chain if chains else self._saving)(drafter, queries)
        if wanted:
            return wanted, saving
        slower_than_target = drafter.costs.of_rows(1) > self._tradeoff.plain_seconds
        for each in queries:
            if each.reason is Reason.NO_GUESS:
                costly = slower_than_target or drafter.forecast(each) > 0.5
                each.reason = Reason.COSTLY if costly else Reason.UNLIKELY
        return {}, 0.0

    def _saving(self, drafter: TrackedDrafter, queries: Queries) -> tuple[Queries, float]:
        tradeoff, spent = self._tradeoff, self._step.routine_seconds()
        now = {each: each.survivals() for each in self._step.scheduled}
        net_tokens = tradeoff.best(list(now.values()), spent).net_tokens
        for count in _PROPOSALS_AHEAD:
            asked = now | {s: _survivals_if_asked(drafter, s, q, count) for s, q in queries.items()}
            drafting = spent + count * _routine_seconds(drafter, queries.values())
            choice = tradeoff.best(list(asked.values()), drafting)
            lengths = dict(zip(asked, choice.lengths, strict=True))
            if wanted := {each: q for each, q in queries.items() if lengths[each] > q.depth}:
                gain = (choice.net_tokens - net_tokens) / tradeoff.tokens_per_second
                saving = gain - _MARGIN * count * _routine_seconds(drafter, wanted.values())
                if saving > 0:
                    return wanted, saving
        return {}, 0.0

    def _saving_of_a_chain(
        self, drafter: TrackedDrafter, queries: Queries
    ) -> tuple[Queries, float]:
        """Also choose the `passes`: first as if rows were free, then for the rows that pay."""
        tradeoff, spent = self._tradeoff, self._step.routine_seconds()
        rate, first = tradeoff.tokens_per_second, _routine_seconds(drafter, queries.values())
        later = drafter.chained_seconds(queries.values())
        margin = _MARGIN_FOR_ANOTHER_CHAIN if drafter in self._asked else _MARGIN
        price = ChainPrice(margin * first * rate, _MARGIN * later * rate)
        now = {each: each.survivals() for each in self._step.scheduled}
        hoped = {s: _survivals_if_asked(drafter, s, q, q.limit) for s, q in queries.items()}
        most = price.best_passes(queries, now, hoped)
        net_tokens = tradeoff.best(list(now.values()), spent).net_tokens if most else 0.0
        while most:
            asked = now | {s: _survivals_if_asked(drafter, s, q, most) for s, q in queries.items()}
            choice = tradeoff.best(list(asked.values()), spent + first + (most - 1) * later)
            verified = {s: asked[s][:n] for s, n in zip(asked, choice.lengths, strict=True)}
            wanted = {each: q for each, q in queries.items() if len(verified[each]) > q.depth}
            passes = min(price.best_passes(wanted, now, verified), most)
            if passes and (gain := choice.net_tokens - net_tokens - price.of(passes)) > 0:
                return with_passes(wanted, passes), gain / rate
            most //= 2  # A shorter chain may be fair to the other sequences where this one is not.
        return {}, 0.0

    def _worth_catching_up(
        self, drafter: TrackedDrafter, queries: Queries, saving: float
    ) -> Queries:
        """Keep the queries for which the drafter may catch up now, with profit and fairness."""
        step, tradeoff, remaining = self._step, self._tradeoff, self._pace.remaining
        # The slack is the delay that every sequence can bear. Those that ask win it back later.
        repaid = {each: saving * remaining(each.sequence) / 2 for each in queries}
        slack = min(
            allowance.seconds + repaid.get(each, 0.0)
            for each, allowance in zip(step.scheduled, tradeoff.allowances, strict=True)
        )
        slack -= tradeoff.plain_seconds + step.one_off_seconds
        ready = {}
        for each, query in sorted(queries.items(), key=lambda item: item[1].estimated_rows):
            seconds = _catch_up_seconds(drafter, query)
            ledger = drafter.history(each.sequence).ledger
            ledger.note_wanted(saving / len(queries))
            missed_tokens = min(each.sequence.generated, query.estimated_rows)
            if not ledger.repays(seconds, remaining(each.sequence), missed_tokens):
                each.reason = Reason.CATCH_UP
            elif seconds > max(slack, 0.0):
                each.reason = Reason.FAIRNESS
            else:
                slack -= seconds
                ready[each] = query
        return ready


def _routine_seconds(drafter: TrackedDrafter, queries: Iterable[DraftQuery]) -> float:
    """Estimate the time of one proposal for each query, had the drafter kept up."""
    return drafter.costs.seconds(load_of(queries, _ROUTINE_ROWS))


def _catch_up_seconds(drafter: TrackedDrafter, query: DraftQuery) -> float:
    if query.estimated_rows <= _ROUTINE_ROWS + len(query.expected):
        return 0.0
    return drafter.costs.seconds(load_of([query])) - _routine_seconds(drafter, [query])


def _survivals_if_asked(
    drafter: TrackedDrafter, each: ScheduledSequence, query: DraftQuery, proposals: int
) -> list[float]:
    """Predict a sequence's survivals after this many proposals of the drafter's usual quality."""
    usual, chances = drafter.forecast(each), [draft.chance for draft in each.drafts]
    count = min(len(query.expected) + proposals * drafter.batch_drafter.typical_tokens, query.limit)
    for place in range(query.depth, query.depth + count):
        if place < len(chances):
            mended = _SECOND_OPINION * usual * (1 - chances[place])
            chances[place] = max(usual, chances[place] + mended)
        else:
            chances.append(usual)
    return survivals_of(chances)
