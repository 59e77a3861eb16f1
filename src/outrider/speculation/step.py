"""One step's batch: the scheduler chooses its sequences, and the planner adds their drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from outrider.sequence.request import DraftToken, Leaf
from outrider.sequence.sequence import Sequence
from outrider.sequence.text_mode import TextMode
from outrider.speculation.drafters.interface import Proposal, common_length
from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.survival import survivals_of

Clock = Callable[[], float]


class Reason(StrEnum):
    """Why a sequence had no draft verified in a step, as `stood_down` reports it."""

    OFF = "speculation_off"
    CONTROL = "set_by_control"
    NO_ROOM = "no_room"
    NO_GUESS = "no_guess"
    UNLIKELY = "guesses_too_unlikely"
    COSTLY = "drafter_too_costly"
    CATCH_UP = "catch_up_not_repaid"
    FAIRNESS = "fair_to_other_requests"
    FAILED = "drafter_failed"


class ScheduledSequence:
    """One sequence's part in one step.

    Attributes:
        rows: The tokens that it runs apart from drafts: one, or a chunk of prefill.
        context: Its computed tokens, once those rows have run.
        samples: The rows reach its last token, so the step samples the next.
        decoding: Its reply has begun, and it is past any prefill.
        limit: The most draft tokens that it may have.
        runners_up: How many second choices a drafter is to name for each of its tokens.
        mode: The kind of text by whose acceptance rates its drafts are judged.
        drafts: The best continuation that the drafters' `proposals` add up to.
        overruled: By depth, a token that lost its place in the drafts to another drafter's.
        verified: How many of the drafts get a row.
        leaves: The second choices that get a row too, the likeliest first.
        accepted: How many of all those were kept, once the step is settled.
        kept_leaf: The leaf among the accepted ones, if any.
        exploring: Its drafts or rows are there to be learned from, whether or not they pay.
        reason: The cause to report if no draft gets a row.
    """

    def __init__(self, sequence: Sequence, rows: int) -> None:
        self.sequence, self.rows = sequence, rows
        self.context = sequence.page_table.length + rows
        self.samples = rows == sequence.uncomputed
        self.decoding = sequence.uncomputed == 1 and sequence.generated > 0
        self.limit = sequence.room_for_drafts if self.decoding else 0
        self.runners_up = 0
        self.mode: TextMode = "prose"
        self.drafts: list[DraftToken] = []
        self.overruled: dict[int, DraftToken] = {}
        self.proposals: list[Proposal] = []
        self.verified = self.accepted = 0
        self.leaves: list[Leaf] = []
        self.kept_leaf: Leaf | None = None
        self.exploring = False
        self.reason = Reason.NO_GUESS

    @property
    def verified_ids(self) -> list[int]:
        return [draft.token for draft in self.drafts[: self.verified]]

    @property
    def draft_rows(self) -> int:
        return self.verified + len(self.leaves)

    @property
    def path(self) -> list[DraftToken]:
        """List the verified draft tokens, or if a leaf was kept, those that lead to it and it."""
        leaf = self.kept_leaf
        return [*self.drafts[: leaf.depth], leaf.draft] if leaf else self.drafts[: self.verified]

    @property
    def counted(self) -> list[DraftToken]:
        """List one verified token for each depth, so that statistics count each position once."""
        return [*(path := self.path), *self.drafts[len(path) : self.verified]]

    def cut(self, rows: int) -> None:
        """Verify no more than `rows` draft tokens. Leaves go first, as they need their siblings."""
        self.verified = min(self.verified, rows)
        del self.leaves[rows - self.verified :]

    def note_accepted(self, new_tokens: list[int]) -> None:
        self.accepted = depth = common_length(new_tokens, self.verified_ids)
        for leaf in self.leaves:
            if leaf.depth == depth and [leaf.draft.token] == new_tokens[depth : depth + 1]:
                self.kept_leaf, self.accepted = leaf, depth + 1

    def survivals(self) -> list[float]:
        return survivals_of([draft.chance for draft in self.drafts])


@dataclass(eq=False, slots=True)
class Step:
    """A batch, and the times that were measured and estimated for it.

    Attributes:
        spare_rows: The rows of the forward pass that are left for draft tokens.
        draft_seconds: All the time before the target's forward pass, planning included.
        one_off_seconds: The part of `draft_seconds` that went into catching up and probing.
        verify_seconds: The time of the target's forward pass.
        plain_seconds: What that would have taken without drafts, as estimated afterwards.
        plain_token_seconds: What it would have taken without drafts and without prefill.
        experts_touched: The mean number of experts that an MoE layer used in the pass.
    """

    scheduled: list[ScheduledSequence]
    spare_rows: int
    clock: Clock
    started: float
    draft_seconds: float = 0.0
    one_off_seconds: float = 0.0
    verify_seconds: float = 0.0
    plain_seconds: float = 0.0
    plain_token_seconds: float = 0.0
    experts_touched: float = 0.0

    def routine_seconds(self) -> float:
        """Return the time spent drafting so far, without catching up and probing."""
        return max((self.draft_seconds or self.clock() - self.started) - self.one_off_seconds, 0.0)

    def load(self, with_drafts: bool) -> Load:
        return Load.of((s.rows + s.draft_rows * with_drafts, s.context) for s in self.scheduled)
