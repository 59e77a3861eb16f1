"""What speculation keeps about one request, from its first step to its last."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from outrider.api.errors import EngineError
from outrider.speculation.drafters.interface import Subject
from outrider.speculation.estimates.survival import Offset
from outrider.speculation.estimates.text_mode import ModeTracker
from outrider.speculation.reply_tally import ReplyTally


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
        forgone: By the name of each drafter that has yet to catch up.
        credit: The seconds by which the request is ahead of its fair share of speed.
        failure: Set in strict mode when a drafter fails, to end the request.
    """

    def __init__(self, subject: Subject, pieces: Sequence[bytes], speculates: bool) -> None:
        self.subject = subject
        self.speculates = speculates
        self.mode_tracker = ModeTracker()
        self.offsets: defaultdict[object, Offset] = defaultdict(Offset)
        self.forgone: defaultdict[str, Forgone] = defaultdict(Forgone)
        self.credit = 0.0
        self.failure: EngineError | None = None
        self.tally = ReplyTally()
        self._pieces = pieces

    @property
    def generated(self) -> int:
        return len(self.subject.tokens) - self.subject.prompt_length

    def read(self, tokens: Sequence[int]) -> None:
        """Follow the kind of text through the reply's new tokens."""
        self.mode_tracker.read(b"".join([self._pieces[token] for token in tokens]))
