"""Whether asking a costly drafter is expected to save more time than it takes."""

from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.questions import (
    Question,
    catch_up_seconds,
    load_of,
    routine_seconds,
)
from outrider.speculation.planning.tradeoff import Tradeoff
from outrider.speculation.step import Step
from outrider.speculation.track import Reason
from outrider.speculation.tracked_drafter import TrackedDrafter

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
_MULTIPLE_PER_STEP, _LARGEST_MULTIPLE = 0.4, 4.0


class Valuation:
    """For one step: compares the best plan with a drafter's usual answer and without it."""

    def __init__(self, step: Step, tradeoff: Tradeoff, pace: Pace) -> None:
        self._step, self._tradeoff, self._pace = step, tradeoff, pace

    def worth_asking(self, source: TrackedDrafter, questions: list[Question]) -> list[Question]:
        """Those that pay, catching up included. The bids of the others are told why not."""
        if source.costs.seconds(load_of(questions)) < _NEGLIGIBLE * self._tradeoff.plain_seconds:
            return questions
        paying, saving = self._expected_saving(source, questions)
        ready = self._worth_catching_up(source, paying, saving) if paying else []
        if ready and len(ready) < len(paying):
            ready, _ = self._expected_saving(source, ready)
        for question in ready:
            question.bid.track.forgone.pop(source.name, None)
            self._step.one_off_seconds += catch_up_seconds(source, question)
        return ready

    def _expected_saving(
        self, source: TrackedDrafter, questions: list[Question]
    ) -> tuple[list[Question], float]:
        """Those whose answers would be verified, and the seconds that asking them would save."""
        tradeoff, spent = self._tradeoff, self._step.routine_seconds()
        now = {bid: bid.survivals() for bid in self._step.bids}
        net_tokens = tradeoff.best(list(now.values()), spent).net_tokens
        for answers in _ANSWERS_AHEAD:
            if_asked = now | {q.bid: _survivals_if_asked(source, q, answers) for q in questions}
            drafting = spent + answers * routine_seconds(source, questions)
            selection = tradeoff.best(list(if_asked.values()), drafting)
            lengths = dict(zip(if_asked, selection.lengths, strict=True))
            if wanted := [q for q in questions if lengths[q.bid] > q.depth]:
                gain = (selection.net_tokens - net_tokens) / tradeoff.tokens_per_second
                if (saving := gain - _MARGIN * answers * routine_seconds(source, wanted)) > 0:
                    return wanted, saving
        slower_than_target = source.costs.of_rows(1) > tradeoff.plain_seconds
        for bid, _, _ in questions:
            if bid.reason is Reason.NO_GUESS:
                costly = slower_than_target or source.outlook(bid) > 0.5
                bid.reason = Reason.COSTLY if costly else Reason.UNLIKELY
        return [], 0.0

    def _worth_catching_up(
        self, source: TrackedDrafter, questions: list[Question], saving: float
    ) -> list[Question]:
        """Nobody knows how long a reply will be, so catching up waits for savings to add up."""
        step, tradeoff, remaining = self._step, self._tradeoff, self._pace.remaining
        # The delay that every request can bear. Those who ask win it back over their replies' rest.
        repaid = {q.bid: saving * remaining(q.bid.track) / 2 for q in questions}
        slack = min(
            allowance.seconds + repaid.get(bid, 0.0)
            for bid, allowance in zip(step.bids, tradeoff.allowances, strict=True)
        )
        slack -= tradeoff.plain_seconds + step.one_off_seconds
        ready = []
        for question in sorted(questions, key=lambda question: question.rows):
            track, seconds = question.bid.track, catch_up_seconds(source, question)
            forgone = track.forgone[source.name]
            forgone.steps += 1
            forgone.seconds += saving / len(questions)
            # What is left of the reply, as a multiple of the stretch that the drafter has missed.
            still_to_come = remaining(track) / min(track.generated, question.rows)
            multiple = min(max(_MULTIPLE_PER_STEP * forgone.steps, 1.0), _LARGEST_MULTIPLE)
            if seconds > forgone.seconds * min(multiple, still_to_come):
                question.bid.reason = Reason.CATCH_UP
            elif seconds > max(slack, 0.0):
                question.bid.reason = Reason.FAIRNESS
            else:
                slack -= seconds
                ready.append(question)
        return ready


def _survivals_if_asked(source: TrackedDrafter, question: Question, answers: int) -> list[float]:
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
