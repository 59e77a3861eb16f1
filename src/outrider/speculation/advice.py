"""Tells the user that a drafter does not pay, and what to try."""

import math

from outrider.core.arrays import ceil_div
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.source import Source

_WORTHWHILE_GAIN = 1.05
_GOOD_CHANCE = 0.75
_LONGEST_DRAFT = 16


def verdict(source: Source, target: Costs, fixed: bool) -> str | None:
    """One line about a costly drafter, if it cannot speed up even a request that runs alone."""
    hits, outcomes = source.hits, source.outcomes
    # Generous while outcomes are few, so that bad luck convicts nobody.
    at_best = (hits + 1 + math.sqrt(hits)) / (outcomes + 1)
    chance = min(at_best, max(_GOOD_CHANCE, hits / (outcomes + 1)))
    if _best_gain(source, target, chance) >= _WORTHWHILE_GAIN:
        return None
    pass_share = source.costs.of_rows(1) / target.of_rows(1)
    if _best_gain(source, target, _GOOD_CHANCE) >= _WORTHWHILE_GAIN:
        cause = f"only {hits} of its {outcomes} guesses were right"
        advice = "a lower temperature or a drafter closer to the model (see --draft auto)"
    elif pass_share > 0.25:
        cause = f"each answer takes {pass_share:.0%} of the time of one of the model's own tokens"
        advice = "a drafter that takes about a tenth (see --draft auto)"
    else:
        rows = target.of_rows(4) / target.of_rows(1)
        cause = f"verifying 3 drafts takes {rows:.1f} times as long as one token here"
        advice = "more --threads"
    sequel = "--speculation auto would stand it down" if fixed else "It mostly stands down"
    return f"The drafter {source.name} does not pay: {cause}. {sequel}. Try {advice}, or drop it."


def _best_gain(source: Source, target: Costs, chance: float) -> float:
    def gain(drafts: int) -> float:
        tokens = sum(chance**depth for depth in range(drafts + 1))
        answers = ceil_div(drafts, source.drafter.reach)
        seconds = target.of_rows(1 + drafts) + answers * source.costs.of_rows(1)
        return tokens * target.of_rows(1) / seconds

    return max(map(gain, range(1, _LONGEST_DRAFT)))
