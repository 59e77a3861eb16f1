"""Sizes the context and the KV cache to fit the memory that the weights leave.

A model with sliding-window or recurrent layers also keeps *hybrid state* for each running sequence.
That does not grow with the context as the KV cache does, so it limits how many sequences can run.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import ModelPlan, inventory_of
from outrider.backends.state_kinds import by_pool
from outrider.kv_cache import hybrid_sizes
from outrider.models.specs import AttentionSpec
from outrider.speculation.drafters.lookup import REPLY_MEMORY_BYTES
from outrider.system.arrays import ceil_div
from outrider.system.progress import format_bytes

# This is set aside for scratch buffers, the HTTP server and the requests' own state.
WORKING_BYTES = 300_000_000 + REPLY_MEMORY_BYTES
_SHARE_FOR_CACHE = 0.85
_SHORTEST_DEFAULT_CONTEXT = 256
# For each number of a key or value: under one byte of two, because of the scales.
_BYTES_SAVED_BY_INT8 = 0.8
_PAGE_ROUNDING = 4096  # The CPU rounds a page up to this, which can swallow a smaller saving.
# Cached prefixes stay resident, so by default they get a quarter of the KV cache, or two contexts.
_IDLE_SHARE, _IDLE_CONTEXTS = 0.25, 2
# A default context shrinks to leave hybrid state for this many sequences, or for as many as fit in
# this share of the memory, but never below this length.
_USUAL_SEQUENCES, _USUAL_HYBRID_SHARE, _SHORTEST_HYBRID_CONTEXT = 4, 0.25, 4096
# Hybrid state gets this share of the memory beyond one context, and whatever pages cannot use.
_SPARE_HYBRID_SHARE = 0.5
_LEAST_WANTED_SEQUENCES, _CHOSEN_TOKENS_PER_SEQUENCE = 8, 1024


class HybridStateSize(NamedTuple):
    """Gives the sizes of one model's hybrid state, for forward passes of up to `rows` tokens."""

    reach: int
    window_page_bytes: int
    state_checkpoint_bytes: int
    rows: int

    def slots(self, sequences: int, tokens: int) -> tuple[int, int]:
        """Count the window pages and state checkpoints for sequences of up to `tokens` each."""
        each = min(
            hybrid_sizes.window_pages_per_sequence(self.reach), ceil_div(tokens, PAGE_TOKENS)
        )
        window_pages = sequences * each + hybrid_sizes.shared_window_pages(self.rows)
        saved = hybrid_sizes.SHARED_CHECKPOINTS
        saved += sequences * hybrid_sizes.CHECKPOINTS_PER_SEQUENCE
        return window_pages, saved if self.state_checkpoint_bytes else 0

    def bytes_for(self, sequences: int, tokens: int) -> int:
        window_pages, saved = self.slots(sequences, tokens)
        return window_pages * self.window_page_bytes + saved * self.state_checkpoint_bytes


def hybrid_state_size_of(plan: ModelPlan, rows: int) -> HybridStateSize | None:
    """Return the sizes of a model's hybrid state, or None if it has only full attention."""
    if plan.reach is None:
        return None
    sizes = plan.state_bytes
    return HybridStateSize(plan.reach, sizes.window_page, sizes.checkpoint, rows)


def page_bytes_saved_by_int8(plan: ModelPlan) -> float:
    """Count only keys and values, since latents, indexers and hidden states stay in floats."""
    kept, _ = by_pool(inventory_of(plan.architecture, plan.weights.use).state)
    keys = sum(each.kv_heads * each.head_size for each in kept if isinstance(each, AttentionSpec))
    return _BYTES_SAVED_BY_INT8 * PAGE_TOKENS * 2 * keys // _PAGE_ROUNDING * _PAGE_ROUNDING


class Footprint(NamedTuple):
    """Gives the memory that a target and its draft need together.

    `savings` has the bytes by which each of some flags would shrink the weights or the buffers.
    """

    weight_bytes: int
    page_bytes: int
    hybrid_states: Sequence[HybridStateSize] = ()
    working_bytes: int = WORKING_BYTES
    savings: Sequence[tuple[str, int]] = ()
    page_bytes_saved_by_int8: float = 0

    def hybrid_bytes(self, sequences: int, tokens: int) -> int:
        return sum(each.bytes_for(sequences, tokens) for each in self.hybrid_states)

    def fitting_sequences(self, room: float, tokens: int, most: int) -> int:
        return bisect_right(range(1, most + 1), room, key=lambda n: self.hybrid_bytes(n, tokens))

    def state_bytes(self, tokens: int, sequences: int = 1) -> int:
        pages = ceil_div(tokens, PAGE_TOKENS)
        return pages * self.page_bytes + self.hybrid_bytes(sequences, tokens)

    def needed_bytes(self, tokens: int) -> float:
        """Return the least available memory in which a context of `tokens` fits."""
        return self.weight_bytes + self.working_bytes + self.state_bytes(tokens) / _SHARE_FOR_CACHE

    def fitting_tokens(self, room: float, sequences: int = 1) -> int:
        lengths = range(PAGE_TOKENS, 2**40, PAGE_TOKENS)
        pages = bisect_right(lengths, room, key=lambda n: self.state_bytes(n, sequences))
        return pages * PAGE_TOKENS


@dataclass(frozen=True)
class MemoryPlan:
    """Divides the memory that the weights leave.

    `idle_pages` is the most that the prefix cache may keep, and `hybrid_sequences` the number of
    long sequences whose hybrid state fits at once.
    """

    context: int
    pages: int
    idle_pages: int
    hybrid_sequences: int
    hybrid_bytes: int


def plan_memory(
    config: Config,
    footprint: Footprint,
    *,
    available: int,
    model_context: int,
    gpu: str | None = None,
) -> MemoryPlan:
    """Choose the context length and the KV cache's size. `gpu` names the device, for errors."""
    if config.max_model_len and config.max_model_len > model_context:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is longer than "
            f"the model's own context of {model_context} tokens"
        )
    room = (available - footprint.weight_bytes - footprint.working_bytes) * _SHARE_FOR_CACHE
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
        if fitting_tokens:
            flag = "--kv-cache-tokens" if chosen_tokens else "--max-model-len"
            flags = _flags_that_fit(config, footprint, available, needed_tokens)
            ways = [f"{flag} {fitting_tokens}", *flags]
        else:  # The weights come first, and a later error can say what context they leave.
            shortest = min(needed_tokens, _SHORTEST_DEFAULT_CONTEXT)
            ways = _flags_that_fit(config, footprint, available, shortest)
        ways += ["a smaller model", "--backend cpu"] if gpu else ["a smaller model"]
        advice = f"{', '.join(ways[:-1])}, or {ways[-1]}" if ways[1:] else ways[0]
        where = f" on {gpu}" if gpu else ""
        raise ConfigError(
            f"not enough memory{where}: the weights need {format_bytes(weight_bytes)}, a KV cache "
            f"of {needed_tokens:,} tokens {format_bytes(kv_bytes / _SHARE_FOR_CACHE)} and buffers "
            f"{format_bytes(footprint.working_bytes)}, but {format_bytes(available)} "
            f"is available; try {advice}"
        )
    running, longest = config.max_running_requests, config.max_model_len or model_context
    usual_sequences = footprint.fitting_sequences(_USUAL_HYBRID_SHARE * room, longest, running)
    usual_sequences = max(usual_sequences, _USUAL_SEQUENCES)
    roomy = footprint.fitting_tokens(room, min(running, usual_sequences))
    usual_tokens = max(roomy, min(fitting_tokens, _SHORTEST_HYBRID_CONTEXT))
    context = config.max_model_len or min(model_context, chosen_tokens or usual_tokens)
    return _divide(config, footprint, room, context, usual_sequences)


def _flags_that_fit(config: Config, footprint: Footprint, available: int, tokens: int) -> list[str]:
    """List the flags that would each make `tokens` fit, or else all together if that would."""
    savings = {flag: float(saved) for flag, saved in footprint.savings if saved > 0}
    if not config.kv_cache_dtype and (each := footprint.page_bytes_saved_by_int8):
        savings["--kv-cache-dtype int8"] = ceil_div(tokens, PAGE_TOKENS) * each / _SHARE_FOR_CACHE
    missing = footprint.needed_bytes(tokens) - available
    alone = [flag for flag, saved in savings.items() if saved >= missing]
    return alone or ([" ".join(savings)] if sum(savings.values()) >= missing else [])


def _divide(
    config: Config, footprint: Footprint, room: float, context: int, usual_sequences: int
) -> MemoryPlan:
    """Divide `room` between pages of the KV cache and hybrid state."""
    pages_each = ceil_div(context, PAGE_TOKENS) + 1
    least_pages = pages_each - 1
    most_pages = max(config.max_running_requests, _IDLE_CONTEXTS) * pages_each
    wanted = config.max_running_requests
    if chosen_tokens := config.kv_cache_tokens:
        least_pages = most_pages = ceil_div(chosen_tokens, PAGE_TOKENS)
        wanted = min(wanted, chosen_tokens // _CHOSEN_TOKENS_PER_SEQUENCE)
    wanted = max(wanted, _LEAST_WANTED_SEQUENCES)
    spare = room - least_pages * footprint.page_bytes
    share = max(_SPARE_HYBRID_SHARE * spare, room - most_pages * footprint.page_bytes)
    hybrid_sequences = max(
        footprint.fitting_sequences(share, context, wanted),
        footprint.fitting_sequences(spare, context, min(usual_sequences, wanted)),
        1,
    )
    hybrid_bytes = footprint.hybrid_bytes(hybrid_sequences, context)
    fitting_pages = int((room - hybrid_bytes) // footprint.page_bytes)
    pages = idle = min(fitting_pages, most_pages)
    if not config.kv_cache_tokens:
        idle = min(pages, max(int(_IDLE_SHARE * pages), _IDLE_CONTEXTS * pages_each))
    idle = idle if config.prefix_cache else 0
    return MemoryPlan(context, pages, idle, hybrid_sequences, hybrid_bytes)
