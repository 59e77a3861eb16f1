"""What a drafter is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from outrider.sampling.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Ask:
    """Guess what follows `tokens`.

    Attributes:
        tokens: The prompt and the committed reply. It only ever grows, and is not to be changed.
        limit: The most tokens to guess, at least one.
        give_up_below: Once a draft's survival is lower, more guesses are worth no real work.
        sampler: Lets a model guess with the request's own settings and noise.
    """

    request_id: int
    tokens: Sequence[int]
    limit: int
    give_up_below: float
    sampler: Sampler


@dataclass(slots=True)
class Draft:
    """Guessed tokens. `survivals[i]` is the chance that token i and all before it are accepted."""

    tokens: list[int] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)

    @property
    def survival(self) -> float:
        return self.survivals[-1] if self.survivals else 1.0

    @property
    def expected_tokens(self) -> float:
        return sum(self.survivals)

    def append(self, token: int, chance: float) -> None:
        """Add a token that is accepted with this chance if the ones before it are."""
        self.survivals.append(self.survival * chance)
        self.tokens.append(token)

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[:length], self.survivals[:length])


class Drafter(Protocol):
    """Only proposes: a wrong or broken drafter costs time, and never changes a reply.

    It is not asked at every step, so it keeps its own place in each request and catches up.
    """

    name: str

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """One draft for each ask. A draft may be empty."""

    def release(self, request_id: int) -> None:
        """Drop whatever is kept for a request, which may be nothing."""
