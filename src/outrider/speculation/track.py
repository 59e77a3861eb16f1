"""What speculation keeps about one request, from its first step to its last."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from outrider.core.errors import EngineError
from outrider.core.results import DraftCount, SpeculationStats
from outrider.speculation.drafters.interface import Subject
from outrider.speculation.estimates.survival import Offset
from outrider.speculation.estimates.text_mode import ModeTracker


class Reason(StrEnum):
    """Why a request had no drafts in a step."""

    OFF = "speculation_off"
    CONTROL = "set_by_control"
    NO_ROOM = "no_room"
    NO_GUESS = "no_guess"
    UNLIKELY = "guesses_too_unlikely"
    COSTLY = "drafter_too_costly"
    CATCH_UP = "catch_up_not_repaid"
    FAIRNESS = "fair_to_other_requests"
    FAILED = "drafter_failed"


@dataclass(slots=True)
class Forgone:
    """What a drafter would have saved, in how many steps, had it been caught up."""

    seconds: float = 0.0
    steps: int = 0


class Track:
    """
    Attributes:
        offsets: How this request differs from the usual, for each calibrator.
        credit: The seconds by which the request is ahead of its fair share of speed.
        failure: Set in strict mode when a drafter fails, to end the request.
    """

    def __init__(self, subject: Subject, pieces: Sequence[bytes], speculates: bool) -> None:
        self.subject = subject
        self.speculates = speculates
        self.text = ModeTracker()
        self.offsets: defaultdict[object, Offset] = defaultdict(Offset)
        self.forgone: defaultdict[str, Forgone] = defaultdict(Forgone)
        self.credit = 0.0
        self.failure: EngineError | None = None
        self.tally = Tally()
        self._pieces = pieces

    @property
    def generated(self) -> int:
        return len(self.subject.tokens) - self.subject.prompt_length

    def read(self, tokens: Sequence[int]) -> None:
        self.text.read(b"".join([self._pieces[token] for token in tokens]))


class Tally:
    """The figures that a reply reports."""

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
                name: DraftCount(n, self.accepted[name]) for name, n in self.drafted.items()
            },
            by_position=tuple(
                DraftCount(n, self._accepted_at[i]) for i, n in self._drafted_at.items()
            ),
            stood_down=dict(self.stood_down.most_common()),
            drafter_failures=dict(self.failures),
        )
