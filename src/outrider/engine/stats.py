"""The engine's load and totals at one moment, for metrics, the status page and benchmarks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outrider.api.results import SpeculationStats
from outrider.sequence.request import EngineRequest
from outrider.sequence.sequence import Sequence


class SequenceStats(NamedTuple):
    """The progress of one running sequence. `remaining` tokens are left before its length limit."""

    id: int
    request: EngineRequest
    generated: int
    remaining: int
    finished: bool

    @classmethod
    def of(cls, sequence: Sequence) -> "SequenceStats":
        remaining, ended = sequence.max_length - len(sequence.tokens), bool(sequence.finish_reason)
        return cls(sequence.id, sequence.request, sequence.generated, remaining, ended)


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    """A copy of the engine's figures. Totals count from when the engine started.

    Attributes:
        waiting: Sequences that wait for a place in the batch, for pages or for their prompt.
        prompt_tokens: Tokens of finished prefills. `cached_tokens` of them were prefix cache hits.
        kv_cache_usage: The share in use of whichever pool of the KV cache runs out first.
        idle_pages: Pages that only the prefix cache keeps.
        speculation: The sum over all sequences, so a step counts once for each that it decoded.
        drafting_seconds: The time that each drafter has taken, by its name.
    """

    running: tuple[SequenceStats, ...]
    waiting: int
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    total_pages: int
    idle_pages: int
    kv_cache_usage: float
    speculation: SpeculationStats
    drafting_seconds: Mapping[str, float]
