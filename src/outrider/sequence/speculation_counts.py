"""Counts what speculation did, for one reply or for a whole engine."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from outrider.api.results import DraftCount, SpeculationStats
from outrider.sequence.request import DraftToken


class SpeculationCounts:
    """The running totals behind `SpeculationStats`. One thread counts, and any may read."""

    def __init__(self) -> None:
        self.steps = self.tokens = 0
        self.draft_seconds = self.verify_seconds = self.plain_seconds = 0.0
        self.stood_down: Counter[str] = Counter()
        self.drafter_failures: Counter[str] = Counter()
        # Verified draft tokens by their drafter, their position and whether they were accepted.
        self._drafts: Counter[tuple[str, int, bool]] = Counter()

    def count_drafts(self, verified: Sequence[DraftToken], accepted: int) -> None:
        """Count one step's verified draft tokens, of which the first `accepted` were kept."""
        for position, draft in enumerate(verified):
            self._drafts[draft.drafter, position, position < accepted] += 1

    def stats(self) -> SpeculationStats:
        if not self.steps:
            return SpeculationStats()
        by_drafter, by_position = dict[Any, DraftCount](), dict[Any, DraftCount]()
        for (drafter, position, accepted), count in self._drafts.copy().items():
            for totals, key in ((by_drafter, drafter), (by_position, position)):
                before = totals.get(key, DraftCount(0, 0))
                totals[key] = DraftCount(before.drafted + count, before.accepted + count * accepted)
        return SpeculationStats(
            steps=self.steps,
            tokens_per_step=self.tokens / self.steps,
            estimated_gain=self.plain_seconds / (self.draft_seconds + self.verify_seconds),
            draft_seconds=self.draft_seconds,
            verify_seconds=self.verify_seconds,
            by_drafter=by_drafter,
            by_position=tuple(by_position.values()),
            stood_down=dict(self.stood_down.copy().most_common()),
            drafter_failures=dict(self.drafter_failures),
        )
