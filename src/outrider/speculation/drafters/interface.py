"""The interface that every drafter implements: it gets queries, and returns proposals."""

import operator
import sys
from collections import abc
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, Protocol

from outrider.backends.row_sampling import SamplingRun
from outrider.backends.step import SegmentOutput
from outrider.sampling.sampler import SampledRows
from outrider.sequence.sequence import Sequence
from outrider.speculation.estimates.survival import Signals, log_odds

DrafterKind = Literal["lookup", "prediction", "grammar", "model", "head", "custom"]


@dataclass(slots=True)
class DraftQuery:
    """Asks for up to `limit` tokens that follow the sequence's tokens and then `drafted`.

    Attributes:
        drafted: This step's draft tokens so far, from any drafter. They may never be committed.
        expected: What other drafters say comes next, shorter than `limit`. A drafter with
            `verifies_expected` runs it in the same forward pass, and so proposes several tokens.
        probe: The query only tests the drafter, so a rough answer will do if it is much cheaper.
        runners_up: How many second choices to name for each token, if it can.
        estimated_rows: What the drafter's `estimated_rows` returned for this query.
        passes: For a drafter that `chains`, how many passes are to give tokens. Each one after the
            first adds one token, and all of them together stay within `limit`.
    """

    sequence: Sequence
    drafted: abc.Sequence[int]
    limit: int
    expected: abc.Sequence[int] = ()
    probe: bool = False
    runners_up: int = 0
    estimated_rows: int = 0
    passes: int = 1

    @property
    def depth(self) -> int:
        return len(self.drafted)

    def plan_rows(
        self, earlier: abc.Sequence[int], following: abc.Sequence[int | None] = ()
    ) -> SamplingRun:
        """Plan how the drafter's rows are sampled, as `Sampler.plan_draft` does."""
        return self.sequence.sampler.plan_draft(earlier, following, self.runners_up)


@dataclass(slots=True)
class Proposal:
    """A drafter's tokens for one query, each with its evidence, given the tokens before it.

    A drafter gives `tokens` and `signals`, and perhaps each token's `runners_up`, as a `Sample` has
    them. `TrackedDrafter.score` adds the rest: each token's chance of acceptance, the drafter's
    name, and the draft tokens that the proposal `follows`.
    """

    tokens: list[int] = field(default_factory=list)
    signals: list[Signals] = field(default_factory=list)
    runners_up: list[abc.Sequence[tuple[int, float]]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    drafter: str = ""
    follows: abc.Sequence[int] = ()

    def add_sample(self, query: DraftQuery, output: SegmentOutput, row: int, *more: float) -> None:
        """Append the token that a draft model or head samples from a row of its output.

        Its signals are 1, the log-odds of its own probability, the temperature, and any `more`.
        """
        sampler, rows = query.sequence.sampler, SampledRows(output.samples[0], output.logits)
        sample = sampler.sample_draft(rows, row, [*query.drafted, *self.tokens], query.runners_up)
        self.tokens.append(sample.token)
        self.runners_up.append(sample.runners_up)
        self.signals.append((1.0, log_odds(sample.probability), min(sampler.temperature, 2), *more))


class BatchDrafter(Protocol):
    """A drafter as the engine sees it, which drafts for a whole batch of sequences at once.

    It only proposes: a wrong or broken one costs time, and never changes a reply. The public
    `Drafter` is simpler, and `CustomDrafter` adapts it to this.

    It may be asked several times in a step or not at all, so it keeps its own place in each
    sequence and catches up.

    Attributes:
        kind: Decides how the terminal and the web UI show its tokens.
        prior: A weight for each signal. Until outcomes teach better, the weighted sum of a token's
            signals is taken for the log-odds that it is accepted. The first signal is always 1,
            and the others should stay within a few units of 0. A drafter without evidence has
            `prior = (log_odds,)`, and gives each token the signals `(1.0,)`.
        typical_tokens: About how many tokens one proposal holds.
        free: It costs so little that it is always asked, and its cost is not learned.
        max_depth: It drafts no further than this past the committed tokens.
        verifies_expected: It makes use of a query's `expected` tokens.
    """

    name: str
    kind: DrafterKind = "custom"
    prior: Signals
    typical_tokens: int
    free: bool
    max_depth: int = sys.maxsize
    verifies_expected: bool = False

    def estimated_rows(self, query: DraftQuery) -> int:
        """Return 0 to skip the query, or else the tokens that answering it would run.

        The drafter's time is learned as a function of this number. A `free` drafter returns 1.
        """

    def chains(self, queries: abc.Collection[DraftQuery]) -> bool:
        """Say whether it can run several `passes` for these queries, and wait only once."""
        return False

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        """Return a proposal, perhaps empty, for each query. No two queries share a sequence."""

    def release(self, sequence: Sequence) -> None:
        """Drop whatever is kept for a sequence, if anything. It may be asked about again later."""


def common_length(left: abc.Iterable[int], right: abc.Iterable[int]) -> int:
    """Count the tokens at the start of two texts that are the same."""
    return sum(takewhile(bool, map(operator.eq, left, right)))
