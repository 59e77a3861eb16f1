"""The public protocol for users' own drafters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, SupportsIndex

from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, slots=True)
class DraftRequest:
    """A request whose next tokens are to be guessed.

    Attributes:
        id: The same at every step of one request, and different for every other.
        tokens: The prompt and the reply so far, never a guess. It is a read-only view, whose
            slices are lists. From one call to the next it grows by any number of tokens, or none.
        prompt_length: How many of the tokens are the prompt.
        limit: The most guesses that can be used, at least 1. Any more are cut.
        cache_salt: Text from one request may serve another only if this is the same.
    """

    id: int
    tokens: Sequence[int]
    prompt_length: int
    limit: int
    cache_salt: str | None = None


class Vocabulary(Protocol):
    """The target model's tokens, as a drafter's `setup` gets them."""

    @property
    def size(self) -> int:
        """Every token id is below this."""

    def encode(self, text: str) -> list[int]:
        """The text's tokens, with no start or end token added."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The tokens' text, special tokens included. Part of a character becomes U+FFFD."""


class Drafter(Protocol):
    """Guesses how replies go on. Whatever it does, the replies stay the same.

    Any object with `propose` will do. These are optional:

    - `name`, for logs and statistics. The default is the name of its class.
    - `setup(vocabulary)`, called once at load with the model's `Vocabulary`.
    - `release(request_id)`, called when what it keeps for a request should go. A request that was
      only paused comes back later under the same id.

    All calls come from one thread, one at a time. `check_drafter` tests a drafter without a model.
    """

    def propose(
        self, request: DraftRequest, /
    ) -> Sequence[SupportsIndex | tuple[SupportsIndex, float]] | NDArray[Any] | None:
        """The token ids that are likely to come next, in order. None or empty means no guess.

        An entry may be a pair `(token, confidence)`, with the chance, from 0 to 1, that the token
        is right if those before it are.
        """
