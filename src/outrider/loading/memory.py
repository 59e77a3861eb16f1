"""Fits the context and the pool of pages to the memory that is left beside the weights."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import ModelPlan
from outrider.kv_cache import hybrid_sizes
from outrider.speculation.drafters.lookup import REPLY_MEMORY_BYTES
from outrider.system.arrays import ceil_div
from outrider.system.progress import format_bytes

# For scratch buffers, the HTTP server and the requests' own state.
_WORKING_BYTES = 300_000_000 + REPLY_MEMORY_BYTES
_SHARE_FOR_PAGES = 0.85
_SHORTEST_DEFAULT_CONTEXT = 256
# Idle pages stay resident, so the prefix cache does not get all of a pool that we sized ourselves.
_IDLE_SHARE, _IDLE_CONTEXTS = 0.25, 2
# A default context gives way to this many trails, or to as many as fit in this share of the pool,
# but not below this length.
_USUAL_TRAILS, _USUAL_SHARE_FOR_TRAILS, _SHORTEST_CONTEXT_FOR_TRAILS = 4, 0.25, 4096
# Of the memory beyond one full context, trails get this share, and what pages have no use for.
_SHARE_FOR_TRAILS = 0.5
_LEAST_WANTED_TRAILS, _CHOSEN_TOKENS_FOR_A_TRAIL = 8, 1024


class HybridFootprint(NamedTuple):
    """The state of one model's windowed and recurrent layers, for passes of up to `rows`."""

    reach: int
    window_page_bytes: int
    state_checkpoint_bytes: int
    rows: int

    def slots(self, sequences: int, tokens: int) -> tuple[int, int]:
        """The recent pages and the snapshots for sequences of up to `tokens` each."""
        each = min(hybrid_sizes.window_pages_each(self.reach), ceil_div(tokens, PAGE_TOKENS))
        window_pages = sequences * each + hybrid_sizes.shared_window_pages(self.rows)
        state_checkpoints = (
            sequences * hybrid_sizes.STATE_CHECKPOINTS_EACH + hybrid_sizes.SHARED_STATE_CHECKPOINTS
        )
        return window_pages, state_checkpoints if self.state_checkpoint_bytes else 0


def trail_of(plan: ModelPlan, rows: int) -> HybridFootprint | None:
    if plan.reach is None:
        return None
    return HybridFootprint(
        plan.reach, plan.state_bytes.window_page, plan.state_bytes.snapshot, rows
    )


class Footprint(NamedTuple):
    """Of a target and its draft together."""

    weight_bytes: int
    page_bytes: int
    hybrid_states: Sequence[HybridFootprint] = ()

    def hybrid_bytes(self, sequences: int, tokens: int) -> int:
        sizes = ((trail, *trail.slots(sequences, tokens)) for trail in self.hybrid_states)
        return sum(
            t.window_page_bytes * pages + t.state_checkpoint_bytes * saved
            for t, pages, saved in sizes
        )

    def fitting_trails(self, room: float, tokens: int, most: int) -> int:
        return bisect_right(range(1, most + 1), room, key=lambda n: self.hybrid_bytes(n, tokens))

    def state_bytes(self, tokens: int, sequences: int = 1) -> int:
        return ceil_div(tokens, PAGE_TOKENS) * self.page_bytes + self.hybrid_bytes(
            sequences, tokens
        )

    def needed_bytes(self, tokens: int) -> float:
        """The least available memory with which a context of `tokens` is accepted."""
        return self.weight_bytes + _WORKING_BYTES + self.state_bytes(tokens) / _SHARE_FOR_PAGES

    def fitting_tokens(self, room: float, sequences: int = 1) -> int:
        lengths = range(PAGE_TOKENS, 2**40, PAGE_TOKENS)
        return PAGE_TOKENS * bisect_right(
            lengths, room, key=lambda n: self.state_bytes(n, sequences)
        )


@dataclass(frozen=True)
class MemoryPlan:
    """`hybrid_states` counts the long sequences whose windows and recurrent state fit at once."""

    context: int
    pages: int
    idle_pages: int
    hybrid_states: int
    hybrid_bytes: int


def plan_memory(
    config: Config,
    footprint: Footprint,
    *,
    available: int,
    model_context: int,
    gpu: str | None = None,
) -> MemoryPlan:
    """`gpu` names whose memory it is."""
    if config.max_model_len and config.max_model_len > model_context:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is longer than "
            f"the model's own context of {model_context} tokens"
        )
    room = (available - footprint.weight_bytes - _WORKING_BYTES) * _SHARE_FOR_PAGES
    fitting_tokens = footprint.fitting_tokens(room)
    chosen_tokens = config.kv_cache_tokens
    if chosen_tokens and chosen_tokens < (config.max_model_len or 0):
        raise ConfigError(
            f"--kv-cache-tokens {chosen_tokens} is less than --max-model-len "
            f"{config.max_model_len}; the KV cache must hold one whole context"
        )
    needed_tokens = (
        chosen_tokens or config.max_model_len or min(model_context, _SHORTEST_DEFAULT_CONTEXT)
    )
    if fitting_tokens < needed_tokens:
        weight_bytes, kv_bytes = footprint.weight_bytes, footprint.state_bytes(needed_tokens)
        advice = "a smaller model or --quantization q4_0"
        if fitting_tokens > 0:
            flag = "--kv-cache-tokens" if chosen_tokens else "--max-model-len"
            advice = f"{flag} {fitting_tokens}, {advice}"
        where, way_out = (f" on {gpu}", ", or --backend cpu") if gpu else ("", "")
        raise ConfigError(
            f"not enough memory{where}: the weights need {format_bytes(weight_bytes)}, a KV cache "
            f"of {needed_tokens:,} tokens {format_bytes(kv_bytes / _SHARE_FOR_PAGES)} and buffers "
            f"{format_bytes(_WORKING_BYTES)}, but {format_bytes(available)} is available; "
            f"try {advice}{way_out}"
        )
    running, longest = config.max_running_requests, config.max_model_len or model_context
    usual_trails = footprint.fitting_trails(_USUAL_SHARE_FOR_TRAILS * room, longest, running)
    usual_trails = max(usual_trails, _USUAL_TRAILS)
    roomy = footprint.fitting_tokens(room, min(running, usual_trails))
    usual_tokens = max(roomy, min(fitting_tokens, _SHORTEST_CONTEXT_FOR_TRAILS))
    context = config.max_model_len or min(model_context, chosen_tokens or usual_tokens)
    return _divided(config, footprint, room, context, usual_trails)


def _divided(
    config: Config, footprint: Footprint, room: float, context: int, usual_trails: int
) -> MemoryPlan:
    pages_each = ceil_div(context, PAGE_TOKENS) + 1
    least_pages = pages_each - 1
    most_pages = max(config.max_running_requests, _IDLE_CONTEXTS) * pages_each
    wanted = config.max_running_requests
    if chosen_tokens := config.kv_cache_tokens:
        least_pages = most_pages = ceil_div(chosen_tokens, PAGE_TOKENS)
        wanted = min(wanted, chosen_tokens // _CHOSEN_TOKENS_FOR_A_TRAIL)
    wanted = max(wanted, _LEAST_WANTED_TRAILS)
    spare = room - least_pages * footprint.page_bytes
    share = max(_SHARE_FOR_TRAILS * spare, room - most_pages * footprint.page_bytes)
    hybrid_states = max(
        footprint.fitting_trails(share, context, wanted),
        footprint.fitting_trails(spare, context, min(usual_trails, wanted)),
        1,
    )
    hybrid_bytes = footprint.hybrid_bytes(hybrid_states, context)
    fitting_pages = int((room - hybrid_bytes) // footprint.page_bytes)
    pages = idle = min(fitting_pages, most_pages)
    if not config.kv_cache_tokens:
        idle = min(pages, max(int(_IDLE_SHARE * pages), _IDLE_CONTEXTS * pages_each))
    return MemoryPlan(
        context, pages, idle if config.prefix_cache else 0, hybrid_states, hybrid_bytes
    )
