"""Estimates whether a drafter that has fallen behind will save what it costs to catch up.

Nobody knows how long a reply will be, or whether lookup will take it over. So catching up waits for
missed savings to add up, unless this step or recent replies show that it is likely to pay.
"""

from collections import deque
from dataclasses import dataclass

# A drafter catches up once a multiple of what it would have saved so far covers the cost. The
# multiple grows with each step that wanted the drafter.
_MULTIPLE_PER_STEP, _LARGEST_MULTIPLE = 0.4, 4.0
# These shares of one step's saving, repeated for every token that is left, are counted on: the
# first in any case, and up to the second if recent replies bear that out.
_TRUSTED_SHARE, _LARGEST_SHARE = 0.05, 0.5
# Savings are estimates, which run high beside lookup, so only this share of earlier ones counts.
_RECENT_REPLIES, _SHARE_OF_USUAL = 8, 0.5


class RecentSavings:
    """The seconds that a drafter saved, or would have, on each of the latest replies."""

    def __init__(self) -> None:
        self._savings = deque[float](maxlen=_RECENT_REPLIES)
        self.lower_quartile = 0.0

    def add(self, seconds: float) -> None:
        self._savings.append(seconds)
        self.lower_quartile = sorted(self._savings)[len(self._savings) // 4]


@dataclass(slots=True)
class Ledger:
    """A drafter's expected savings on one sequence, in seconds.

    Attributes:
        total, latest: Those of all steps that wanted the drafter, and of the last one.
        missed, missed_steps: Those that were lost since it was last asked, and in how many steps.
    """

    recent: RecentSavings
    total: float = 0.0
    latest: float = 0.0
    missed: float = 0.0
    missed_steps: int = 0

    def note_wanted(self, saving: float) -> None:
        self.latest = saving
        self.total += saving
        self.missed += saving
        self.missed_steps += 1

    def note_asked(self) -> None:
        self.missed, self.missed_steps = 0.0, 0

    def repays(self, seconds: float, tokens_left: float, tokens_missed: int) -> bool:
        """Say whether the rest of the reply is likely to repay a catch-up of this length."""
        multiple = min(max(_MULTIPLE_PER_STEP * self.missed_steps, 1.0), _LARGEST_MULTIPLE)
        as_so_far = self.missed * min(multiple, tokens_left / tokens_missed)
        ceiling = tokens_left * self.latest
        as_usual = _SHARE_OF_USUAL * (self.recent.lower_quartile - self.total)
        likely = min(max(as_usual, _TRUSTED_SHARE * ceiling), _LARGEST_SHARE * ceiling)
        return seconds <= max(as_so_far, likely)
