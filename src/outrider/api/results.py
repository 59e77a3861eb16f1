"""What a request gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]

# The drafter that copies from a request's own `prediction`.
PREDICTION = "prediction"


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token's log-probability under the model itself, before penalties and temperature."""

    token_id: int
    token_bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def token(self) -> str:
        """The token as text. Part of a character shows as escaped bytes."""
        return self.token_bytes.decode(errors="backslashreplace")


@dataclass(frozen=True)
class DraftCount:
    """Drafts that were verified, and those of them that were kept."""

    drafted: int
    accepted: int


@dataclass(frozen=True, kw_only=True)
class SpeculationStats:
    """What speculation did for one request, over the steps after its first token.

    Attributes:
        tokens_per_step: Counts the target's own token, so plain decoding has 1.
        estimated_gain: The time that plain decoding in the same batches is estimated to have
            taken, over the time that these steps took. It is not a measurement.
        draft_seconds: What these steps spent on drafting, for the whole batch.
        verify_seconds: What they spent in the target model, for the whole batch.
        by_position: The first entry counts each step's first draft, and so on.
        stood_down: For each reason, the steps in which it left the request without drafts.
        drafter_failures: How often each drafter raised, stalled or gave nonsense for it.
    """

    steps: int = 0
    tokens_per_step: float = 1.0
    estimated_gain: float = 1.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    by_drafter: Mapping[str, DraftCount] = field(default_factory=dict, hash=False)
    by_position: tuple[DraftCount, ...] = ()
    stood_down: Mapping[str, int] = field(default_factory=dict, hash=False)
    drafter_failures: Mapping[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts and times of one request. Decoding is timed from the first token to the last.

    `cached_tokens` are those of the prompt that came from the prefix cache.
    """

    prompt_tokens: int
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    prefill_seconds: float
    decode_seconds: float
    speculation: SpeculationStats = SpeculationStats()
    cached_tokens: int = 0

    @property
    def tokens_per_second(self) -> float:
        """The decode rate: tokens after the first, over the time after the first."""
        return (self.completion_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The verified tokens of one step. Only the last chunk has `finish_reason` and `stats`."""

    text: str
    reasoning: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason | None = None
    stats: Stats | None = None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. `logprobs` is empty unless the request asked for them.

    In a chat, `text` is the answer alone, and `reasoning` what the model thought before it.
    """

    text: str
    reasoning: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason
    stats: Stats


def join_chunks(chunks: Sequence[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason is not None
    assert last.stats is not None
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        finish_reason=last.finish_reason,
        stats=last.stats,
    )
