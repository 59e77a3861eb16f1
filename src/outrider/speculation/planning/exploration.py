"""Tries what the planner believes does not pay, in case that has changed.

One kind of probe asks a drafter that stands down for a few guesses. The other verifies more rows
than pay, to time them. Each has a budget of seconds, which grows by a share of every step's time,
and waits until that covers what it is expected to lose.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.speculation.estimates.costs import ONE_ROW
from outrider.speculation.planning.drafting import Drafting
from outrider.speculation.planning.questions import Question, load_of
from outrider.speculation.planning.tradeoff import Survivals, Tradeoff
from outrider.speculation.step import Step
from outrider.speculation.tracked_drafter import TrackedDrafter

# The share of the time for all probes, and the part of it for drafters. Rows get the rest.
_SHARE, _SHARE_FOR_DRAFTERS = 0.011, 0.008
# In plain steps. The least keeps probes that look free from running at every step.
_LEAST_ROW_COST, _MOST_ROW_BUDGET = 0.04, 2.0
_STALE_AFTER_STEPS = 8
# One wrong guess proves little, and after a catch-up more of them are cheap. So a probe is several
# tries, for as long as each reads few rows, and they overrun its cost by less than this share.
_TRIES, _ROWS_IN_A_LATER_TRY, _MOST_OVERRUN = 5, 16, 0.5
# A drafter is thought poor, or hopeless, if its guesses are less likely than this.
_POOR, _HOPELESS = 0.7, 0.4
# A probe in which a hopeless drafter was right may have failed by bad luck, so this much of the
# next one is paid already.
_PREPAID_SHARE = 0.6
# A probe waits for requests that can spare its time, but short ones must not bar it for ever:
# it goes ahead once its budget is this many times its cost.
_OVERDUE = 1.3
_CHEAPER_THAN_THOUGHT = 0.9


@dataclass(slots=True)
class _DrafterProbe:
    """
    Attributes:
        idle_steps: Since the drafter was last asked because that paid.
        budget: The seconds that have been saved up for its probes.
        cost: What the latest probe was expected to take.
        tries_left: Of the probe that is under way, if any.
        hits: The drafter's right guesses, as of its last try.
    """

    idle_steps: int = 0
    budget: float = 0.0
    cost: float = 0.0
    tries_left: int = 0
    hits: int = 0


class Explorer:
    def __init__(self, sources: Sequence[TrackedDrafter]) -> None:
        self._probes = {source: _DrafterProbe() for source in sources if not source.drafter.free}
        self._row_budget = self._row_cost = 0.0

    def probe_drafters(self, step: Step, drafting: Drafting, tradeoff: Tradeoff) -> None:
        """Ask each drafter that has stood down for one guess, which needs no row to be tested."""
        for source, probe in self._probes.items():
            probe.idle_steps = 0 if source in drafting.consulted else probe.idle_steps + 1
            if probe.idle_steps < _STALE_AFTER_STEPS:
                probe.tries_left = 0
                continue
            probe.budget += _SHARE_FOR_DRAFTERS * tradeoff.plain_seconds / len(self._probes)
            if not (probe.tries_left or probe.budget >= source.seconds_at_best(ONE_ROW)):
                continue
            questions = drafting.questions_for(source, probe=True)
            question = min(questions, key=lambda q: (q.depth, q.rows), default=None)
            if question and self._may_try(source, probe, question, tradeoff):
                before = source.seconds
                drafting.consult(source, [question])
                question.bid.exploring = True
                source.confirm_costs()
                probe.budget -= source.seconds - before
                step.one_off_seconds += source.seconds - before

    def probe_rows(self, step: Step, tradeoff: Tradeoff, survivals: Survivals) -> None:
        """Give one request more rows than pay, as many as the budget covers, to see their cost."""
        least = _LEAST_ROW_COST * tradeoff.plain_seconds
        lengths = [bid.verified for bid in step.bids]
        cut = [own[length:] for own, length in zip(survivals, lengths, strict=True)]
        if self._row_budget < least or not any(cut) or (tradeoff.one_length and len(cut) > 1):
            return
        chosen = cut.index(max(cut, key=list))  # the request whose next guess is likeliest
        bid, planned, tokens = step.bids[chosen], tradeoff.seconds_for(lengths), 0.0
        slack = tradeoff.slack_seconds - step.routine_seconds() if len(lengths) > 1 else math.inf
        for survival in cut[chosen][: step.spare_rows - sum(lengths)]:
            lengths[chosen] += 1
            tokens += survival
            seconds = tradeoff.seconds_for(lengths)
            loss = max(seconds - planned - tokens / tradeoff.tokens_per_second, least)
            if loss > self._row_budget or seconds > slack:
                break
            bid.verified, bid.exploring, self._row_cost = lengths[chosen], True, loss

    def after_step(self, step: Step, predicted_seconds: float) -> None:
        """A probe that found rows cheaper than thought is free, so the next follows at once."""
        if step.verify_seconds > _CHEAPER_THAN_THOUGHT * predicted_seconds:
            self._row_budget -= self._row_cost
        self._row_cost = 0.0
        earned = (_SHARE - _SHARE_FOR_DRAFTERS * bool(self._probes)) * step.plain_token_seconds
        most = _MOST_ROW_BUDGET * step.plain_token_seconds
        self._row_budget = min(self._row_budget + earned, most)

    def _may_try(
        self, source: TrackedDrafter, probe: _DrafterProbe, question: Question, tradeoff: Tradeoff
    ) -> bool:
        if probe.tries_left:
            # A right guess from a drafter that is thought poor earns it another try.
            outlook = source.outlook(question.bid)
            surprised = source.hits > probe.hits and outlook < _POOR
            probe.tries_left -= not surprised
            probe.hits = source.hits
            if surprised and outlook < _HOPELESS:
                probe.budget = max(probe.budget, _PREPAID_SHARE * probe.cost)
            affordable = surprised or probe.budget > -_MOST_OVERRUN * probe.cost
            return affordable and question.rows <= _ROWS_IN_A_LATER_TRY
        # Costs that were learned in a stall must not put off the probe that would correct them.
        cost = source.seconds_at_best(load_of([question]))
        cost += (_TRIES - 1) * source.seconds_at_best(ONE_ROW)
        must_wait = cost > tradeoff.slack_seconds and probe.budget < _OVERDUE * cost
        if cost > probe.budget or must_wait:
            return False
        probe.budget = probe.cost = cost
        probe.tries_left, probe.hits = _TRIES - 1, source.hits
        source.reopen()
        return True
