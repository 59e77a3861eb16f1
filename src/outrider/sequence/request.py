"""What the engine is given to do, and what it reports back."""

import hashlib
import sys
import uuid
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from outrider.api.errors import EngineError, RequestError
from outrider.api.options import NO_OPTIONS, Options
from outrider.api.params import SamplingParams
from outrider.api.results import Chunk, Stats, TokenLogprob
from outrider.kv_cache.boundaries import Boundaries
from outrider.sampling.bans import Bans
from outrider.sampling.dry import Repeats
from outrider.sampling.thinking import ThinkingRules
from outrider.structured_output.constraint import Constraint
from outrider.text.control_tokens import NO_CONTROL_TOKENS, ControlTokens
from outrider.text.detokenizer import StopStrings
from outrider.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EngineRequest:
    """One checked prompt, and how to make its choices. Under a grammar, each has a constraint."""

    prompt: Sequence[int]
    params: SamplingParams
    options: Options = NO_OPTIONS
    prediction: Sequence[int] = ()
    bans: Bans | None = None
    constraints: Sequence[Constraint] = ()
    thinking: ThinkingRules | None = None
    control_tokens: ControlTokens = NO_CONTROL_TOKENS
    repeats: Repeats | None = None

    @cached_property
    def stops(self) -> StopStrings:
        return StopStrings(self.params.stop)

    @property
    def has_unique_replies(self) -> bool:
        """Say whether no later request may be drafted from this one's replies."""
        return self.options.private_prompt and self.options.settings_digest is None

    @cached_property
    def drafter_salt(self) -> str | None:
        """Return the key that two requests must share for one to be drafted from the other's text.

        Strangers share it only if they would get the same reply anyway.
        """
        if not self.options.private_prompt:
            return self.params.cache_salt
        if self.has_unique_replies:
            return uuid.uuid4().hex
        prompt = hashlib.sha256(array("q", self.prompt)).hexdigest()
        return f"{self.params.cache_salt}:{self.options.settings_digest}:{prompt}"

    def boundaries(self, tokens: Sequence[int], tokenizer: Tokenizer) -> Boundaries:
        """Say where others may reuse `tokens`, the prompt and a reply, from the prefix cache."""
        if not self.options.private_prompt:
            return Boundaries()
        return Boundaries(
            tokens,
            prompt_length=len(self.prompt),
            private_length=sys.maxsize if self.options.private_reply else len(self.prompt),
            message_ends=tokenizer.message_ends,
            line_ends=tokenizer.line_ends,
        )


class DraftToken(NamedTuple):
    """A proposed token, with its chance of being accepted if the draft tokens before it are."""

    token: int
    chance: float
    drafter: str


class Leaf(NamedTuple):
    """A second choice for the draft token at `depth`. Nothing is drafted after it."""

    depth: int
    draft: DraftToken
    survival: float


@dataclass(frozen=True, slots=True)
class Ending:
    """How a reply ended. `queue_seconds` is the part of `stats.prefill_seconds` spent queued."""

    stats: Stats
    stop_string: str | None
    reasoning_tokens: int
    queue_seconds: float


class PrefillProgress(NamedTuple):
    """Counts a prompt's tokens: all of them, the cached ones, and those done, cached or not."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(slots=True)
class EngineOutput:
    """What one step gave one choice. `index` counts the choices of all the requests in a call.

    The first output has the `prompt_logprobs`, from the second token on, and the last an `ending`.
    `drafts` are the step's verified draft tokens, if the request has `report_drafts`.
    An output with `progress` has nothing else, and comes before the first.
    """

    index: int
    chunk: Chunk
    prompt_logprobs: Sequence[TokenLogprob] = ()
    ending: Ending | None = None
    drafts: Sequence[DraftToken] = ()
    progress: PrefillProgress | None = None


Failure = EngineError | RequestError
# A listener is called on the engine's thread, so it must return at once.
Listener = Callable[[EngineOutput | Failure], None]
