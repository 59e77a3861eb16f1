"""Tries what the planner believes does not pay, in case that has changed.

Each kind of probe has a purse that fills with a share of the time, and waits until the purse
covers what it is expected to lose.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.speculation.estimates.costs import ONE_ROW
from outrider.speculation.planning.drafting import Drafting
from outrider.speculation.planning.market import Market
from outrider.speculation.planning.questions import Question, load_of
from outrider.speculation.source import Source
from outrider.speculation.step import Step

# Of the time. Rows get what the drafters leave.
_SHARE, _SHARE_FOR_DRAFTERS = 0.011, 0.008
# In plain steps. The least keeps probes that look free from running at every step.
_LEAST_PRICE, _FULL_ROW_PURSE = 0.04, 2.0
_STALE_AFTER_STEPS = 8
# One wrong guess proves little, and after a catch-up more of them are cheap.
_TRIES, _ROWS_IN_A_LATER_TRY, _OVERDRAFT = 5, 16, 0.5
# A probe in which a hopeless drafter was right may have failed by bad luck, so this much of the
# next one is paid already.
_HEAD_START = 0.6
# A probe waits for requests that can spare its time, but short ones must not bar it for ever.
_OVERDUE = 1.3
_CHEAPER_THAN_THOUGHT = 0.9


@dataclass(slots=True)
class _Trial:
    """Where a drafter that stands down is in its probing."""

    idle_steps: int = 0
    purse: float = 0.0
    price: float = 0.0
    tries_left: int = 0
    hits: int = 0


class Explorer:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._trials = {source: _Trial() for source in sources if not source.drafter.free}
        self._row_purse = self._row_price = 0.0

    def probe_drafters(self, step: Step, drafting: Drafting, market: Market) -> None:
        """Ask each drafter that has stood down for one guess, which needs no row to be tested."""
        for source, trial in self._trials.items():
            trial.idle_steps = 0 if source in drafting.consulted else trial.idle_steps + 1
            if trial.idle_steps < _STALE_AFTER_STEPS:
                trial.tries_left = 0
                continue
            trial.purse += _SHARE_FOR_DRAFTERS * market.plain_seconds / len(self._trials)
            if not (trial.tries_left or trial.purse >= source.seconds_at_best(ONE_ROW)):
                continue
            questions = drafting.questions_for(source, probe=True)
            question = min(questions, key=lambda q: (q.depth, q.rows), default=None)
            if question and self._may_try(source, trial, question, market):
                before = source.seconds
                drafting.consult(source, [question])
                question.bid.exploring = True
                source.confirm_costs()
                trial.purse -= source.seconds - before
                step.one_off_seconds += source.seconds - before

    def probe_rows(self, step: Step, market: Market, survivals: Sequence[Sequence[float]]) -> None:
        """Give one request more rows than pay, as many as the purse covers, to see their cost."""
        least, lengths = _LEAST_PRICE * market.plain_seconds, [bid.verified for bid in step.bids]
        cut = [own[length:] for own, length in zip(survivals, lengths, strict=True)]
        if self._row_purse < least or not any(cut) or (market.one_length and len(cut) > 1):
            return
        owner = cut.index(max(cut, key=list))
        bid, planned, tokens = step.bids[owner], market.seconds_for(lengths), 0.0
        patience = market.patience - step.routine_seconds() if len(lengths) > 1 else math.inf
        for survival in cut[owner][: step.spare_rows - sum(lengths)]:
            lengths[owner] += 1
            tokens += survival
            seconds = market.seconds_for(lengths)
            loss = max(seconds - planned - tokens / market.rate, least)
            if loss > self._row_purse or seconds > patience:
                break
            bid.verified, bid.exploring, self._row_price = lengths[owner], True, loss

    def after_step(self, step: Step, predicted_seconds: float) -> None:
        """A probe that found rows cheaper than thought is free, so the next follows at once."""
        if step.verify_seconds > _CHEAPER_THAN_THOUGHT * predicted_seconds:
            self._row_purse -= self._row_price
        self._row_price = 0.0
        earned = (_SHARE - _SHARE_FOR_DRAFTERS * bool(self._trials)) * step.plain_token_seconds
        self._row_purse = min(self._row_purse + earned, _FULL_ROW_PURSE * step.plain_token_seconds)

    def _may_try(self, source: Source, trial: _Trial, question: Question, market: Market) -> bool:
        if trial.tries_left:
            # A right guess from a drafter that is thought poor earns it another try.
            outlook = source.outlook(question.bid)
            surprised = source.hits > trial.hits and outlook < 0.7
            trial.tries_left -= not surprised
            trial.hits = source.hits
            if surprised and outlook < 0.4:
                trial.purse = max(trial.purse, _HEAD_START * trial.price)
            affordable = surprised or trial.purse > -_OVERDRAFT * trial.price
            return affordable and question.rows <= _ROWS_IN_A_LATER_TRY
        # Costs that were learned in a stall must not put off the probe that would correct them.
        price = source.seconds_at_best(load_of([question]))
        price += (_TRIES - 1) * source.seconds_at_best(ONE_ROW)
        if price > trial.purse or (price > market.patience and trial.purse < _OVERDUE * price):
            return False
        trial.purse = trial.price = price
        trial.tries_left, trial.hits = _TRIES - 1, source.hits
        source.reopen()
        return True
