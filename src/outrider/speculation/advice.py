"""Tells the user, in plain words, why nothing was drafted and what to try."""

import logging
import math
from collections.abc import Mapping, Sequence

from outrider.speculation.estimates.costs import ONE_ROW, Costs
from outrider.speculation.step import Step
from outrider.speculation.track import Reason
from outrider.speculation.tracked_drafter import TrackedDrafter
from outrider.system.arrays import ceil_div

logger = logging.getLogger(__name__)

# A complaint must hold at several checks in a row, so that a stall does not cause a warning.
_STEPS_BETWEEN_CHECKS, _COMPLAINTS_FOR_A_WARNING = 24, 3
_WORTHWHILE_GAIN = 1.05
_GOOD_CHANCE = 0.75
_COSTLY_SHARE = 0.25
_LONGEST_DRAFT = 16
_FLAGS = "(see --draft auto and --draft none)"

# The API and the metrics give a reason by its name. People are shown these words instead.
REASONS_IN_WORDS: Mapping[str, str] = {
    Reason.OFF: "speculation is off",
    Reason.CONTROL: "a setting that limits drafts allowed none",
    Reason.NO_ROOM: "the reply was at its last token, or the batch or the KV cache was full",
    Reason.NO_GUESS: "nothing could be guessed from the text so far",
    Reason.UNLIKELY: "the guesses were too unlikely to be worth checking",
    Reason.COSTLY: "guessing and checking would take longer than it would save",
    Reason.CATCH_UP: "the draft model would spend longer reading this prompt than it would save",
    Reason.FAIRNESS: "checking guesses would have slowed other requests too much",
    Reason.FAILED: "a drafter failed, and is paused for a while",
}


class Advisor:
    """Warns at most once about each costly drafter."""

    def __init__(self, sources: Sequence[TrackedDrafter], target: Costs, fixed: bool) -> None:
        self._complaints = {source: 0 for source in sources if not source.drafter.free}
        self._target, self._fixed = target, fixed
        self._steps = 0

    def note_step(self, step: Step) -> None:
        if not (self._complaints and any(bid.limit for bid in step.bids)):
            return
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS:
            return
        for source, earlier in list(self._complaints.items()):
            line = None if source.benched else _complaint(source, self._target, self._fixed)
            self._complaints[source] = earlier + 1 if line else 0
            if self._complaints[source] == _COMPLAINTS_FOR_A_WARNING:
                logger.warning("%s", line)
                del self._complaints[source]


def _complaint(source: TrackedDrafter, target: Costs, fixed: bool) -> str | None:
    """One line about a costly drafter, if it cannot speed up even a request that runs alone."""
    hits, outcomes = source.hits, source.outcomes
    # A fixed length keeps timing the drafter. Otherwise its latest costs may be from a stall.
    answer = source.costs.seconds(ONE_ROW) if fixed else source.seconds_at_best(ONE_ROW)

    def gain(chance: float, drafts: int) -> float:
        seconds = target.of_rows(1 + drafts) + ceil_div(drafts, source.drafter.reach) * answer
        return sum(chance**depth for depth in range(drafts + 1)) * target.of_rows(1) / seconds

    def pays_at(chance: float) -> bool:
        return any(gain(chance, n) >= _WORTHWHILE_GAIN for n in range(1, _LONGEST_DRAFT))

    # Generous while outcomes are few, so that bad luck alone causes no complaint.
    at_best = (hits + 1 + math.sqrt(hits)) / (outcomes + 1)
    if pays_at(min(at_best, max(_GOOD_CHANCE, hits / (outcomes + 1)))):
        return None
    if outcomes and not source.has_guessed:
        cause, advice = "it has not made one guess", "testing it with outrider.check_drafter"
    elif pays_at(_GOOD_CHANCE):
        cause = f"only {hits} of its {outcomes} guesses were right"
        advice = f"a drafter made for this very model {_FLAGS} or a lower temperature"
    elif (share := answer / target.of_rows(1)) > _COSTLY_SHARE:
        cause = f"each guess takes {share:.0%} of the time that the model needs for a token"
        advice = f"a drafter that takes about a tenth {_FLAGS}"
    else:
        rows = target.of_rows(4) / target.of_rows(1)
        cause = f"checking 3 guesses takes {rows:.1f} times as long as writing one token here"
        advice = "more --threads"
    sequel = "--speculation auto would skip it" if fixed else "It is mostly skipped"
    return f"The drafter {source.name} saves no time: {cause}. {sequel}. Try {advice}, or drop it."
