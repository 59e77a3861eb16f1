"""Defines the results of a request: its text, its log-probabilities and its statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]

# This names the drafter that copies from a request's own `prediction`.
PREDICTION = "prediction"


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """Gives a token's log-probability before penalties and temperature, and the `top` others."""

    token_id: int
    token_bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def token(self) -> str:
        """Return the token as text. Part of a character shows as escaped bytes."""
        return self.token_bytes.decode(errors="backslashreplace")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """Asks the caller to run a tool. `arguments` is JSON text, unless the reply was cut off."""

    id: str = field(compare=False)
    name: str
    arguments: str


@dataclass(frozen=True)
class DraftCount:
    """Counts the draft tokens that the target model verified, and those that it accepted."""

    drafted: int
    accepted: int


@dataclass(frozen=True, kw_only=True)
class SpeculationStats:
    """Describes speculative decoding for one request, over the steps after its first token.

    Attributes:
        tokens_per_step: The mean acceptance length, with the target's own token. It is at least 1.
        estimated_gain: The speedup over plain decoding in the same batches. It is an estimate.
        draft_seconds: The time that these steps spent drafting, for the whole batch.
        verify_seconds: The time that they spent in the target model, for the whole batch.
        by_position: The first entry counts each step's first draft token, and so on.
        stood_down: For each reason not to draft, the number of steps in which it applied.
        drafter_failures: How often each drafter raised an error, stalled or gave invalid tokens.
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
    """Gives a request's token counts and times. Decoding is timed from the first token to the last.

    `cached_tokens` counts the prompt's tokens that came from the prefix cache.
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
        """Return the decode speed: the tokens after the first, over the time after the first."""
        return (self.completion_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Holds one step's part of a streamed reply, which is the request's choice number `index`.

    Only the first has `prompt_logprobs`, and only the last a `finish_reason`, `stats` and calls.
    """

    text: str
    reasoning: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    index: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: tuple[TokenLogprob | None, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Holds a whole reply. `logprobs` is empty unless the request asked for them.

    In a chat, `text` is the answer alone, and `reasoning` what the model thought before it.

    Attributes:
        prompt: The prompt, if it was given as text.
        prompt_logprobs: If asked for, one for each of `prompt_token_ids`. The first is None.
        index: Its number among the `n` replies to its prompt.
        others: The rest of those replies, in the first. `outputs` has them all.
    """

    text: str
    reasoning: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason
    stats: Stats
    tool_calls: tuple[ToolCall, ...] = ()
    prompt: str | None = field(default=None, repr=False, compare=False)
    prompt_token_ids: tuple[int, ...] = field(default=(), repr=False)
    prompt_logprobs: tuple[TokenLogprob | None, ...] = ()
    index: int = 0
    others: tuple["Completion", ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> tuple["Completion", ...]:
        """Return every reply to the prompt, as in vLLM. This one is the first."""
        return (self, *self.others)

    @property
    def cumulative_logprob(self) -> float | None:
        return sum(entry.logprob for entry in self.logprobs) if self.logprobs else None

    @property
    def message(self) -> dict[str, Any]:
        """Return the reply as the assistant's message, with which to continue the conversation."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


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
        tool_calls=last.tool_calls,
        prompt_logprobs=chunks[0].prompt_logprobs,
        index=last.index,
    )


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """Holds a text's vector."""

    embedding: list[float] = field(hash=False)
    prompt_token_ids: tuple[int, ...] = field(repr=False)

    @property
    def outputs(self) -> "Embedding":
        """Return this same result, so that vLLM's `.outputs.embedding` works."""
        return self


@dataclass(frozen=True, kw_only=True)
class Score:
    """Says how relevant a document is to a query. Higher is better."""

    score: float
    prompt_token_ids: tuple[int, ...] = field(repr=False)

    @property
    def outputs(self) -> "Score":
        """Return this same result, so that vLLM's `.outputs.score` works."""
        return self
