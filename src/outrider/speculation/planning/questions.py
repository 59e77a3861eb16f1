"""What a drafter would be asked about a request, and what its answer would cost."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outrider.speculation.drafters.interface import Ask
from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.step import Bid
from outrider.speculation.tracked_drafter import TrackedDrafter

# A costly drafter checks the guesses of others for as long as they are this likely to survive.
_WORTH_CHECKING = 0.3
# A model that keeps up reads the last accepted draft and the target's own token.
_ROUTINE_ROWS = 2


class Question(NamedTuple):
    """`rows` is the drafter's `work` for the ask, by which its time is estimated."""

    bid: Bid
    ask: Ask
    rows: int

    @property
    def depth(self) -> int:
        return len(self.ask.guesses)


def questions_at(
    source: TrackedDrafter, places: Iterable[tuple[Bid, int]], probe: bool = False
) -> list[Question]:
    """For each bid, what follows that many of its guesses, if the drafter can say."""
    questions = []
    for bid, depth in places if not source.benched else ():
        subject, guesses = bid.track.subject, bid.tokens_before(depth)
        limit = min(bid.limit, source.drafter.horizon) - depth
        if limit > 0 and not (guesses and guesses[-1] in subject.sampler.end_tokens):
            expected = _worth_checking(bid, depth) if source.drafter.checks and not probe else []
            ask = Ask(subject, guesses, limit, expected, probe)
            if rows := source.drafter.work(ask):
                questions.append(Question(bid, ask, rows))
    return questions


def load_of(questions: Sequence[Question], most_unread: int = sys.maxsize) -> Load:
    """The drafter's pass for them all, were none more than `most_unread` tokens behind."""
    return Load.of(
        (min(rows, most_unread + len(ask.expected)), bid.context) for bid, ask, rows in questions
    )


def routine_seconds(source: TrackedDrafter, questions: Sequence[Question]) -> float:
    """What one answer to them all would take, had the drafter kept up."""
    return source.costs.seconds(load_of(questions, _ROUTINE_ROWS))


def catch_up_seconds(source: TrackedDrafter, question: Question) -> float:
    """What the answer takes beyond that, because the drafter is behind."""
    return source.costs.seconds(load_of([question])) - routine_seconds(source, [question])


def _worth_checking(bid: Bid, depth: int) -> list[int]:
    rest = bid.guesses[depth : bid.limit - 1]
    survivals = survivals_of([guess.chance for guess in rest])
    return [guess.token for guess in rest[: sum(each >= _WORTH_CHECKING for each in survivals)]]
