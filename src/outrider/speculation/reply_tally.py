"""What speculation did for one reply, as the reply reports it."""

from collections import Counter
from collections.abc import Sequence

from outrider.api.results import DraftCount, SpeculationStats


class ReplyTally:
    """`drafted`, `accepted` and `failures` go by drafter, and `stood_down` by reason."""

    def __init__(self) -> None:
        self.steps = self.tokens = 0
        self.draft_seconds = self.verify_seconds = self.plain_seconds = 0.0
        self.stood_down: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.drafted: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self._drafted_at: Counter[int] = Counter()
        self._accepted_at: Counter[int] = Counter()

    def count_drafts(self, drafters: Sequence[str], accepted: int) -> None:
        for position, drafter in enumerate(drafters):
            self.drafted[drafter] += 1
            self._drafted_at[position] += 1
            self.accepted[drafter] += position < accepted
            self._accepted_at[position] += position < accepted

    def stats(self) -> SpeculationStats:
        if not self.steps:
            return SpeculationStats()
        return SpeculationStats(
            steps=self.steps,
            tokens_per_step=self.tokens / self.steps,
            estimated_gain=self.plain_seconds / (self.draft_seconds + self.verify_seconds),
            draft_seconds=self.draft_seconds,
            verify_seconds=self.verify_seconds,
            by_drafter={
                name: DraftCount(n, self.accepted[name]) for name, n in self.drafted.copy().items()
            },
            by_position=tuple(
                DraftCount(n, self._accepted_at[i]) for i, n in self._drafted_at.copy().items()
            ),
            stood_down=dict(self.stood_down.copy().most_common()),
            drafter_failures=dict(self.failures),
        )
