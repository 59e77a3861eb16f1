"""Defines the public protocol for users' own drafters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, SupportsIndex

from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, slots=True)
class DraftRequest:
    """Shows a drafter the request that it is to propose tokens for.

    Attributes:
        id: The same at every step of one request, and different for every other.
        tokens: The prompt and the reply so far, without draft tokens. It is a read-only view, whose
            slices are lists. From one call to the next it grows by any number of tokens, or none.
        prompt_length: How many of the tokens are the prompt.
        limit: The most draft tokens that can be used, at least 1. Any more are dropped.
        cache_salt: Use one request's text for another only if this is the same in both.
    """

    id: int
    tokens: Sequence[int]
    prompt_length: int
    limit: int
    cache_salt: str | None = None


class Vocabulary(Protocol):
    """Gives a drafter's `setup` the target model's tokenizer."""

    @property
    def size(self) -> int:
        """Every token id is below this."""

    def encode(self, text: str) -> list[int]:
        """Tokenize text, without adding a BOS or EOS token."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Detokenize, special tokens included. Part of a character becomes U+FFFD."""


class Drafter(Protocol):
    """Proposes draft tokens for the target model to verify. It can never change a reply.

    Any object with `propose` will do. These are optional:

    - `name`, for logs and statistics. The default is the name of its class.
    - `setup(vocabulary)`, called once at load with the model's `Vocabulary`.
    - `release(request_id)`, called when its state for a request can be freed. A request that was
      only preempted comes back later under the same id.

    All calls come from one thread, one at a time. `check_drafter` tests a drafter without a model.
    """

    def propose(
        self, request: DraftRequest, /
    ) -> Sequence[SupportsIndex | tuple[SupportsIndex, float]] | NDArray[Any] | None:
        """Return the token ids that are likely to come next, in order, or None for no draft.

        An entry may be a pair `(token, confidence)`, with the chance, from 0 to 1, that the token
        is right if those before it are.
        """
