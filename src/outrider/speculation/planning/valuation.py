"""Whether asking a costly drafter is expected to save more time than it takes."""

from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.planning.market import Market
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.questions import (
    Question,
    catch_up_seconds,
    load_of,
    routine_seconds,
)
from outrider.speculation.source import Source
from outrider.speculation.step import Step
from outrider.speculation.track import Reason

# A drafter that takes this share of a step is asked without looking at the odds.
_NEGLIGIBLE = 0.003
# An answer must be expected to repay this many times its cost, since estimates err.
_MARGIN = 1.15
# One answer may not pay while several would, where rows get cheap again past an edge.
_ANSWERS_AHEAD = (1, 3)
# Of another drafter's errors, a second opinion mends this share of what it would get right alone.
_SECOND_OPINION = 0.5
# A catch-up is paid for once a multiple of what it would have saved so far covers it. The multiple
# grows with each step that wanted the drafter.
_LEVERAGE_PER_STEP, _MOST_LEVERAGE = 0.4, 4.0


class Valuation:
    """The judgements of one step."""

    def __init__(self, step: Step, market: Market, pace: Pace) -> None:
        self._step, self._market, self._pace = step, market, pace

    def worth_asking(self, source: Source, questions: list[Question]) -> list[Question]:
        if source.costs.seconds(load_of(questions)) < _NEGLIGIBLE * self._market.plain_seconds:
            return questions
        paying, saving = self._prospect(source, questions)
        ready = self._worth_catching_up(source, paying, saving) if paying else []
        if ready and len(ready) < len(paying):
            ready, _ = self._prospect(source, ready)
        for question in ready:
            question.bid.track.forgone.pop(source.name, None)
            self._step.one_off_seconds += catch_up_seconds(source, question)
        return ready

    def _prospect(self, source: Source, questions: list[Question]) -> tuple[list[Question], float]:
        """Those whose answers would be verified, and the seconds that asking them would save."""
        market, spent = self._market, self._step.routine_seconds()
        now = {bid: bid.survivals() for bid in self._step.bids}
        profit = market.best(list(now.values()), spent).profit
        for answers in _ANSWERS_AHEAD:
            hoped = now | {q.bid: _hoped_for(source, q, answers) for q in questions}
            drafting = spent + answers * routine_seconds(source, questions)
            purchase = market.best(list(hoped.values()), drafting)
            lengths = dict(zip(hoped, purchase.lengths, strict=True))
            if wanted := [q for q in questions if lengths[q.bid] > q.depth]:
                gain = (purchase.profit - profit) / market.rate
                if (saving := gain - _MARGIN * answers * routine_seconds(source, wanted)) > 0:
                    return wanted, saving
        for bid, _, _ in questions:
            if bid.reason is Reason.NO_GUESS:
                costly = source.outlook(bid) > 0.5 or source.costs.of_rows(1) > market.plain_seconds
                bid.reason = Reason.COSTLY if costly else Reason.UNLIKELY
        return [], 0.0

    def _worth_catching_up(
        self, source: Source, questions: list[Question], saving: float
    ) -> list[Question]:
        """Nobody knows how long a reply will be, so a drafter first shows what it would save."""
        step, market, remaining = self._step, self._market, self._pace.remaining
        # How long the others can wait. Those who ask are repaid over the rest of their replies.
        repaid = {q.bid: saving * remaining(q.bid.track) / 2 for q in questions}
        patience = min(
            allowance.seconds + repaid.get(bid, 0.0)
            for bid, allowance in zip(step.bids, market.allowances, strict=True)
        )
        patience -= market.plain_seconds + step.one_off_seconds
        ready = []
        for question in sorted(questions, key=lambda question: question.rows):
            track, seconds = question.bid.track, catch_up_seconds(source, question)
            forgone = track.forgone[source.name]
            forgone.steps += 1
            forgone.seconds += saving / len(questions)
            time_to_repay = remaining(track) / min(track.generated, question.rows)
            earned = min(max(_LEVERAGE_PER_STEP * forgone.steps, 1.0), _MOST_LEVERAGE)
            if seconds > forgone.seconds * min(earned, time_to_repay):
                question.bid.reason = Reason.CATCH_UP
            elif seconds > max(patience, 0.0):
                question.bid.reason = Reason.FAIRNESS
            else:
                patience -= seconds
                ready.append(question)
        return ready


def _hoped_for(source: Source, question: Question, answers: int) -> list[float]:
    """A bid's survivals, if the drafter gave this many answers of its usual quality."""
    bid, ask = question.bid, question.ask
    usual, chances = source.outlook(bid), [guess.chance for guess in bid.guesses]
    count = min(len(ask.expected) + answers * source.drafter.reach, ask.limit)
    for place in range(question.depth, question.depth + count):
        if place < len(chances):
            mended = _SECOND_OPINION * usual * (1 - chances[place])
            chances[place] = max(usual, chances[place] + mended)
        else:
            chances.append(usual)
    return survivals_of(chances)
