"""The messages that tell a user why nothing was drafted, and what to try."""

import logging
import math
from collections.abc import Mapping

from outrider.speculation.estimates.costs import ONE_ROW, Costs
from outrider.speculation.step import Reason, Step
from outrider.speculation.tracked_drafter import TrackedDrafter
from outrider.system.arrays import ceil_div

logger = logging.getLogger(__name__)

# A complaint must hold at several checks in a row, so that a stall does not cause a warning.
_STEPS_BETWEEN_CHECKS, _COMPLAINTS_FOR_A_WARNING = 24, 3
_WORTHWHILE_GAIN = 1.05
_GOOD_CHANCE = 0.75
_COSTLY_SHARE = 0.25
_LONGEST_DRAFT = 16
_FLAGS = "(see outrider train, --draft auto and --draft none)"

# The API and the metrics give a reason by its name. People are shown these words instead.
REASONS_IN_WORDS: Mapping[str, str] = {
    Reason.OFF: "speculation is off",
    Reason.CONTROL: "a setting that limits drafts allowed none",
    Reason.NO_ROOM: "the reply was at its last token, or the batch or the KV cache was full",
    Reason.NO_GUESS: "nothing could be guessed from the text so far",
    Reason.UNLIKELY: "the draft tokens were too unlikely to be accepted",
    Reason.COSTLY: "drafting and verifying would take longer than it would save",
    Reason.CATCH_UP: "the draft model would spend longer reading this prompt than it would save",
    Reason.FAIRNESS: "verifying draft tokens would have slowed other requests too much",
    Reason.FAILED: "a drafter failed, and is paused for a while",
}


class Advisor:
    """Warns about each draft model, head or custom drafter that saves no time, at most once."""

    def __init__(self, drafters: list[TrackedDrafter], target: Costs, fixed: bool) -> None:
        self._complaints = {drafter: 0 for drafter in drafters if not drafter.free}
        self._target, self._fixed = target, fixed
        self._steps = 0

    def note_step(self, step: Step) -> None:
        if not (self._complaints and any(each.limit for each in step.scheduled)):
            return
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS:
            return
        for drafter, earlier in list(self._complaints.items()):
            line = None if drafter.suspended else _complaint(drafter, self._target, self._fixed)
            self._complaints[drafter] = earlier + 1 if line else 0
            if self._complaints[drafter] == _COMPLAINTS_FOR_A_WARNING:
                logger.warning("%s", line)
                del self._complaints[drafter]


def _complaint(drafter: TrackedDrafter, target: Costs, fixed: bool) -> str | None:
    """Return a warning if the drafter cannot speed up even a request that runs alone."""
    hits, outcomes = drafter.hits, drafter.outcomes
    # A fixed length keeps timing the drafter. Otherwise its latest costs may be from a stall.
    answer = drafter.costs.seconds(ONE_ROW) if fixed else drafter.seconds_at_best(ONE_ROW)

    def gain(chance: float, drafts: int) -> float:
        seconds = (
            target.of_rows(1 + drafts)
            + ceil_div(drafts, drafter.batch_drafter.typical_tokens) * answer
        )
        return sum(chance**depth for depth in range(drafts + 1)) * target.of_rows(1) / seconds

    def pays_at(chance: float) -> bool:
        return any(gain(chance, n) >= _WORTHWHILE_GAIN for n in range(1, _LONGEST_DRAFT))

    # Generous while outcomes are few, so that bad luck alone causes no complaint.
    at_best = (hits + 1 + math.sqrt(hits)) / (outcomes + 1)
    if pays_at(min(at_best, max(_GOOD_CHANCE, hits / (outcomes + 1)))):
        return None
    if outcomes and not drafter.has_drafted:
        cause = "it has not proposed a single token"
        advice = "testing it with outrider.check_drafter"
    elif pays_at(_GOOD_CHANCE):
        cause = f"only {hits} of its {outcomes} draft tokens were right"
        advice = f"a drafter made for this very model {_FLAGS} or a lower temperature"
    elif (share := answer / target.of_rows(1)) > _COSTLY_SHARE:
        cause = f"drafting a token takes {share:.0%} as long as the model takes to generate one"
        advice = f"a drafter about ten times as fast as the model {_FLAGS}"
    else:
        rows = target.of_rows(4) / target.of_rows(1)
        cause = f"verifying 3 draft tokens takes {rows:.1f} times as long as generating one here"
        advice = "more --threads"
    sequel = "--speculation auto would skip it" if fixed else "It is now used only rarely"
    verdict = f"The drafter {drafter.name} saves no time"
    return f"{verdict}: {cause}. {sequel}. Try {advice}, or remove it."
