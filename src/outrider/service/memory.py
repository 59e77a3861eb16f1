"""Fits the context and the pool of pages to the memory that is left beside the weights."""

from dataclasses import dataclass

from outrider.core.arrays import ceil_div
from outrider.core.batch import PAGE_TOKENS
from outrider.core.config import Config
from outrider.core.errors import ConfigError
from outrider.core.progress import format_bytes
from outrider.speculation.drafters.lookup import REPLY_MEMORY_BYTES

# For scratch buffers, the HTTP server and the requests' own state.
_WORKING_BYTES = 300_000_000 + REPLY_MEMORY_BYTES
_SHARE_FOR_PAGES = 0.85
_SHORTEST_DEFAULT_CONTEXT = 256
# Idle pages stay resident, so the prefix cache does not get all of a pool that we sized ourselves.
_IDLE_SHARE, _IDLE_CONTEXTS = 0.25, 2


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    pages: int
    idle_pages: int


def needed_bytes(weight_bytes: int, page_bytes: int, tokens: int) -> float:
    """The least available memory with which a context of `tokens` is accepted."""
    pool_bytes = ceil_div(tokens, PAGE_TOKENS) * page_bytes
    return weight_bytes + _WORKING_BYTES + pool_bytes / _SHARE_FOR_PAGES


def plan_memory(
    config: Config,
    *,
    available: int,
    weight_bytes: int,
    page_bytes: int,
    model_context: int,
    gpu: str | None = None,
) -> MemoryPlan:
    """`weight_bytes` and `page_bytes` count the draft model too. `gpu` names whose memory it is."""
    if config.max_model_len and config.max_model_len > model_context:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is longer than "
            f"the model's own context of {model_context} tokens"
        )
    fitting_pages = int(
        (available - weight_bytes - _WORKING_BYTES) * _SHARE_FOR_PAGES // page_bytes
    )
    fitting_tokens = fitting_pages * PAGE_TOKENS
    chosen_tokens = config.kv_cache_tokens
    if chosen_tokens and chosen_tokens < (config.max_model_len or 0):
        raise ConfigError(
            f"--kv-cache-tokens {chosen_tokens} cannot hold "
            f"one --max-model-len of {config.max_model_len}"
        )
    needed_tokens = (
        chosen_tokens or config.max_model_len or min(model_context, _SHORTEST_DEFAULT_CONTEXT)
    )
    if fitting_tokens < needed_tokens:
        kv_bytes = ceil_div(needed_tokens, PAGE_TOKENS) * page_bytes
        advice = "a smaller model or --quantization q4_0"
        if fitting_tokens > 0:
            flag = "--kv-cache-tokens" if chosen_tokens else "--max-model-len"
            advice = f"{flag} {fitting_tokens}, {advice}"
        where, way_out = (f" on {gpu}", ", or --backend cpu") if gpu else ("", "")
        raise ConfigError(
            f"not enough memory{where}: the weights need {format_bytes(weight_bytes)}, a context "
            f"of {needed_tokens} tokens {format_bytes(kv_bytes / _SHARE_FOR_PAGES)} and the rest "
            f"{format_bytes(_WORKING_BYTES)}, but {format_bytes(available)} is available; "
            f"try {advice}{way_out}"
        )
    context = config.max_model_len or min(model_context, chosen_tokens or fitting_tokens)
    if chosen_tokens:
        pages = idle = ceil_div(chosen_tokens, PAGE_TOKENS)
    else:
        pages_each = ceil_div(context, PAGE_TOKENS) + 1
        most_ever_used = max(config.max_running_requests, _IDLE_CONTEXTS) * pages_each
        pages = min(fitting_pages, most_ever_used)
        idle = min(pages, max(int(_IDLE_SHARE * pages), _IDLE_CONTEXTS * pages_each))
    return MemoryPlan(context, pages, idle if config.prefix_cache else 0)
