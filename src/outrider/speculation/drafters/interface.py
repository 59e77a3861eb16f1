"""What a drafter is asked, and what it answers."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries
from outrider.kv_cache.page_table import PageTable
from outrider.sampling.sampler import Sampler

Signals = Sequence[float]


@dataclass(eq=False, slots=True, kw_only=True)
class Subject:
    """A request, as its drafters see it. They change nothing that it holds.

    Attributes:
        tokens: The prompt and the committed reply. It only ever grows.
        state: The target's pages. Whenever a drafter is asked, they hold all tokens but the last.
            It may reserve more and write there.
        max_length: The length at which the reply is cut off.
        sampler: Lets a model guess with the request's own settings and noise.
        prediction: What the client expects the reply to be, perhaps nothing.
        cache_salt: The scope of its pages in a prefix cache.
        boundaries: How far others in that scope may reuse those pages.
        drafter_salt: Requests may be drafted from each other's text only if this is the same.
        has_unique_salt: No other call has that salt, so the reply is not worth remembering.
        reuses_prefix: Whether its prompt may come from a prefix cache.
        finished: The reply is whole, as opposed to under way, preempted or cancelled.
    """

    id: int
    tokens: list[int]
    state: PageTable
    prompt_length: int
    max_length: int
    sampler: Sampler
    prediction: Sequence[int] = ()
    cache_salt: str | None = None
    boundaries: Boundaries = EVERY_POSITION
    drafter_salt: str | None = None
    has_unique_salt: bool = False
    reuses_prefix: bool = True
    finished: bool = False


@dataclass(slots=True)
class Ask:
    """Guess up to `limit` tokens that follow the subject's tokens and then `guesses`.

    Attributes:
        guesses: This step's drafts so far, from any drafter. They may never be committed.
        expected: What other drafters say comes next, shorter than `limit`. A drafter that `checks`
            goes through it in the same pass, and so answers with several tokens.
        probe: It only tests the drafter, so a rough answer will do if that is much cheaper.
    """

    subject: Subject
    guesses: Sequence[int]
    limit: int
    expected: Sequence[int] = ()
    probe: bool = False


@dataclass(slots=True)
class Draft:
    """Guessed tokens, each with the drafter's own evidence for it, given the tokens before it."""

    tokens: list[int] = field(default_factory=list)
    signals: list[Signals] = field(default_factory=list)


class Proposer(Protocol):
    """Only proposes: a wrong or broken drafter costs time, and never changes a reply.

    It may be asked several times in a step or not at all, so it keeps its own place in each
    request and catches up.

    Attributes:
        prior: A weight for each signal. Until outcomes teach better, the weighted sum of a guess's
            signals is taken for the log-odds that it is right. The first signal is always 1, and
            the others should stay within a few units of 0.
        reach: About how many tokens one answer holds.
        free: It costs so little that it is always asked, and never timed.
        horizon: It guesses no further than this past the committed tokens.
        checks: It makes use of an ask's `expected`.
    """

    name: str
    prior: Signals
    reach: int
    free: bool
    horizon: int = sys.maxsize
    checks: bool = False

    def work(self, ask: Ask) -> int:
        """The rows, or other units, that its time for an answer goes by. 0 declines the ask."""

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """One draft for each ask, and at most one ask for each subject. A draft may be empty."""

    def release(self, subject: Subject) -> None:
        """Drop whatever is kept for a request, which may be nothing. It may be asked for again."""
