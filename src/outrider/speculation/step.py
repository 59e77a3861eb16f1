"""One step, as speculation sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.speculation.drafters.interface import Signals
from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.estimates.text_mode import TextMode
from outrider.speculation.track import Reason, Track

Clock = Callable[[], float]


class DraftToken(NamedTuple):
    """`chance` is that of being right if the guesses before it are."""

    token: int
    chance: float
    drafter: str


class Answer(NamedTuple):
    """What one drafter said would follow `basis`, kept until the text shows how right it was."""

    drafter: str
    basis: Sequence[int]
    guesses: Sequence[DraftToken]
    signals: Sequence[Signals]


@dataclass(eq=False, slots=True)
class Bid:
    """One request's part in a step.

    Attributes:
        rows: The rows that it has without any drafts: one, or a chunk of prefill.
        context: Its computed tokens, once those rows have run.
        limit: The most drafts that it could use.
        decoding: It has a token of its reply, and this step gives it the next.
        guesses: The best continuation that the drafters have put together.
        verified: How many of those get a row.
        accepted: How many of those were kept, once the step is settled.
        exploring: Its guesses or its rows were had to learn from, whether or not they pay.
        reason: What is to blame if none gets a row.
    """

    track: Track
    rows: int
    context: int
    limit: int
    decoding: bool
    mode: TextMode = "prose"
    guesses: list[DraftToken] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    verified: int = 0
    accepted: int = 0
    exploring: bool = False
    reason: Reason = Reason.NO_GUESS

    @property
    def draft(self) -> list[int]:
        return self.tokens_before(self.verified)

    @property
    def drafts(self) -> list[DraftToken]:
        return self.guesses

    def tokens_before(self, depth: int) -> list[int]:
        return [guess.token for guess in self.guesses[:depth]]

    def survivals(self) -> list[float]:
        return survivals_of([guess.chance for guess in self.guesses])


@dataclass(eq=False, slots=True)
class Step:
    """
    Attributes:
        draft_seconds: All the time before the target's pass, planning included.
        one_off_seconds: The part of that which went into catching up and probing.
        plain_seconds: What the pass would have taken without drafts, as estimated afterwards.
        plain_token_seconds: The same, without any prefill either.
        experts_touched: In the pass, by the mean layer that has any.
    """

    bids: Sequence[Bid]
    spare_rows: int
    clock: Clock
    started: float
    draft_seconds: float = 0.0
    one_off_seconds: float = 0.0
    verify_seconds: float = 0.0
    plain_seconds: float = 0.0
    plain_token_seconds: float = 0.0
    experts_touched: float = 0.0

    @property
    def scheduled(self) -> Sequence[Bid]:
        return self.bids

    def routine_seconds(self) -> float:
        """The drafting so far, or all of it once that is over, without the one-off part."""
        return max((self.draft_seconds or self.clock() - self.started) - self.one_off_seconds, 0.0)

    def load(self, with_drafts: bool) -> Load:
        return Load.of((bid.rows + bid.verified * with_drafts, bid.context) for bid in self.bids)
