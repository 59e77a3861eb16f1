"""Tries what the planner believes does not pay, in case that has changed.

One kind of probe asks a drafter that stands down for a few tokens. The other verifies more rows
than pay, to time them. Each has a budget of seconds, which grows by a share of every step's time,
and waits until that covers what it is expected to lose.
"""

import math
from dataclasses import dataclass

from outrider.speculation.drafters.interface import DraftQuery
from outrider.speculation.estimates.costs import ONE_ROW
from outrider.speculation.planning.drafting import Drafting
from outrider.speculation.planning.tradeoff import Survivals, Tradeoff
from outrider.speculation.step import ScheduledSequence, Step
from outrider.speculation.tracked_drafter import TrackedDrafter, load_of

# The share of the time for all probes, and the part of it for drafters. Rows get the rest.
_SHARE, _SHARE_FOR_DRAFTERS = 0.011, 0.008
# These are in plain steps. The minimum keeps probes that look free from running at every step.
_MIN_ROW_COST, _MAX_ROW_BUDGET = 0.04, 2.0
_STALE_AFTER_STEPS = 8
# One wrong token proves little, and after a catch-up more of them are cheap. So a probe is several
# tries, for as long as each reads few rows, and they overrun its cost by less than this share.
_TRIES, _ROWS_IN_A_LATER_TRY, _MAX_OVERRUN = 5, 16, 0.5
# A drafter is thought poor, or hopeless, if its tokens are less likely than this.
_POOR, _HOPELESS = 0.7, 0.4
# A probe in which a hopeless drafter was right may have failed by bad luck, so this much of the
# next one is paid already.
_PREPAID_SHARE = 0.6
# A probe waits for sequences that can spare its time, but short ones must not bar it for ever:
# it goes ahead once its budget is this many times its cost.
_OVERDUE = 1.3
_CHEAPER_THAN_THOUGHT = 0.9


@dataclass(slots=True)
class _DrafterProbe:
    """The state of probing for one drafter.

    Attributes:
        idle_steps: The steps since the drafter was last asked because that paid.
        budget: The seconds that have been saved up for its probes.
        cost: What the latest probe was expected to take.
        tries_left: The tries left in the probe that is under way, if any.
        hits: The drafter's right tokens, as of its last try.
    """

    idle_steps: int = 0
    budget: float = 0.0
    cost: float = 0.0
    tries_left: int = 0
    hits: int = 0


class Explorer:
    def __init__(self, drafters: list[TrackedDrafter]) -> None:
        self._probes = {drafter: _DrafterProbe() for drafter in drafters if not drafter.free}
        self._row_budget = self._row_cost = 0.0

    def probe_drafters(
        self, step: Step, drafting: Drafting, tradeoff: Tradeoff, steps: int
    ) -> None:
        """Ask each drafter that has stood down for one token, which needs no row to be tested.

        `steps` counts the steps since the last call, which all add to the budgets.
        """
        for drafter, probe in self._probes.items():
            probe.idle_steps = 0 if drafter in drafting.consulted else probe.idle_steps + 1
            if probe.idle_steps < _STALE_AFTER_STEPS:
                probe.tries_left = 0
                continue
            probe.budget += steps * _SHARE_FOR_DRAFTERS * tradeoff.plain_seconds / len(self._probes)
            if not (probe.tries_left or probe.budget >= drafter.seconds_at_best(ONE_ROW)):
                continue
            if not (queries := drafting.queries_for(drafter, probe=True)):
                continue
            each, query = min(
                queries.items(), key=lambda item: (item[1].depth, item[1].estimated_rows)
            )
            if self._may_try(drafter, each, query, tradeoff):
                before = drafter.seconds
                drafting.consult(drafter, {each: query})
                each.exploring = True
                drafter.confirm_costs()
                probe.budget -= drafter.seconds - before
                step.one_off_seconds += drafter.seconds - before

    def probe_rows(self, step: Step, tradeoff: Tradeoff, survivals: Survivals) -> None:
        """Give one sequence more rows than pay, as many as the budget covers, to see their cost."""
        least = _MIN_ROW_COST * tradeoff.plain_seconds
        lengths = [each.verified for each in step.scheduled]
        cut = [own[length:] for own, length in zip(survivals, lengths, strict=True)]
        if self._row_budget < least or not any(cut) or (tradeoff.one_length and len(cut) > 1):
            return
        chosen = cut.index(max(cut, key=list))  # This sequence's next draft token is the likeliest.
        each, planned, tokens = step.scheduled[chosen], tradeoff.seconds_for(lengths), 0.0
        slack = tradeoff.slack_seconds - step.routine_seconds() if len(lengths) > 1 else math.inf
        for survival in cut[chosen][: step.spare_rows - sum(lengths)]:
            lengths[chosen] += 1
            tokens += survival
            seconds = tradeoff.seconds_for(lengths)
            loss = max(seconds - planned - tokens / tradeoff.tokens_per_second, least)
            if loss > self._row_budget or seconds > slack:
                break
            each.verified, each.exploring, self._row_cost = lengths[chosen], True, loss

    def note_step(self, step: Step, predicted_seconds: float) -> None:
        # A probe that found rows cheaper than thought is not charged, so the next follows at once.
        if step.verify_seconds > _CHEAPER_THAN_THOUGHT * predicted_seconds:
            self._row_budget -= self._row_cost
        self._row_cost = 0.0
        earned = (_SHARE - _SHARE_FOR_DRAFTERS * bool(self._probes)) * step.plain_token_seconds
        most = _MAX_ROW_BUDGET * step.plain_token_seconds
        self._row_budget = min(self._row_budget + earned, most)

    def _may_try(
        self,
        drafter: TrackedDrafter,
        each: ScheduledSequence,
        query: DraftQuery,
        tradeoff: Tradeoff,
    ) -> bool:
        """Say whether to go on with the drafter's probe, or to start one if its budget allows."""
        probe = self._probes[drafter]
        if probe.tries_left:
            # A right token from a drafter that is thought poor earns it another try.
            forecast = drafter.forecast(each)
            surprised = drafter.hits > probe.hits and forecast < _POOR
            probe.tries_left -= not surprised
            probe.hits = drafter.hits
            if surprised and forecast < _HOPELESS:
                probe.budget = max(probe.budget, _PREPAID_SHARE * probe.cost)
            affordable = surprised or probe.budget > -_MAX_OVERRUN * probe.cost
            return affordable and query.estimated_rows <= _ROWS_IN_A_LATER_TRY
        # Costs that were learned in a stall must not put off the probe that would correct them.
        cost = drafter.seconds_at_best(load_of([query]))
        cost += (_TRIES - 1) * drafter.seconds_at_best(ONE_ROW)
        must_wait = cost > tradeoff.slack_seconds and probe.budget < _OVERDUE * cost
        if cost > probe.budget or must_wait:
            return False
        probe.budget = probe.cost = cost
        probe.tries_left, probe.hits = _TRIES - 1, drafter.hits
        drafter.reset_confidence()
        return True
