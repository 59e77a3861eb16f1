"""Prometheus metrics: vLLM's and llama.cpp's names, which routers know, and the planner's own."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from outrider.api.config import PAGE_TOKENS
from outrider.engine.request import Ending
from outrider.server.exposition import Exposition, Histogram, HistogramText
from outrider.server.tally import SECONDS, TOKENS, Tally
from outrider.service.service import Service

_OF_REPLIES = {
    "time_to_first_token_seconds": "From queueing to the first token",
    "e2e_request_latency_seconds": "From queueing to the last token",
    "request_queue_time_seconds": "From queueing to admission",
    "request_inference_time_seconds": "From admission to the last token",
    "request_prefill_time_seconds": "From admission to the first token",
    "request_decode_time_seconds": "From the first token to the last",
    "request_time_per_output_token_seconds": "Decoding time over the tokens after the first",
    "request_prompt_tokens": "Tokens in a reply's prompt",
    "request_generation_tokens": "Tokens in a reply",
}
_BETWEEN_STEPS = "Between two steps of a reply, which may bring several tokens"
# Routers need the load afresh. The bulk of the text is kept this long, or until a reply ends.
_DETAILS_SECONDS = 1


class Metrics:
    def __init__(self, service: Service) -> None:
        self._config, self._engine = service.model.config, service.loop.engine
        self.tally = tally = Tally(service.model.speculation.max_draft_tokens)
        self._engine.observer = tally.note_step
        self._finished = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        # preStop hooks compare text: they wait for vLLM's "0.0", or for llama.cpp's bare "0".
        self._labelled = Exposition(float, model_name=self._config.name, engine="0")
        self._bare = Exposition(str)
        self._of_replies = {
            name: Histogram(TOKENS if name.endswith("tokens") else SECONDS) for name in _OF_REPLIES
        }
        self._histograms = [
            HistogramText(self._labelled, f"vllm:{name}", meaning, histogram)
            for name, meaning, histogram in (
                *((name, _OF_REPLIES[name], each) for name, each in self._of_replies.items()),
                ("inter_token_latency_seconds", _BETWEEN_STEPS, tally.step_seconds),
                ("time_per_output_token_seconds", _BETWEEN_STEPS, tally.step_seconds),
                ("iteration_tokens_total", "Tokens read and written by a step", tally.step_tokens),
            )
        ]
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)
        self._details, self._details_due = b"", 0.0

    def render(self) -> bytes:
        if (now := time.monotonic()) >= self._details_due:
            self._details_due = now + _DETAILS_SECONDS
            self._details = generate_latest(self._process) + _encoded(
                *self._drafts(self._labelled, "vllm:"),
                *self._drafts(self._bare, "llamacpp:"),
                *self._planner(),
                *(histogram.text() for histogram in self._histograms),
            )
        return _encoded(*self._load(), *self._llama_cpp()) + self._details

    def note_ending(self, ending: Ending, reason: str) -> None:
        stats, queued = ending.stats, ending.queue_seconds
        total = stats.prefill_seconds + stats.decode_seconds
        later_tokens = stats.completion_tokens - 1
        self._finished[reason] += 1
        self._details_due = 0.0
        for name, value in {
            "time_to_first_token_seconds": stats.prefill_seconds,
            "e2e_request_latency_seconds": total,
            "request_queue_time_seconds": queued,
            "request_inference_time_seconds": total - queued,
            "request_prefill_time_seconds": stats.prefill_seconds - queued,
            "request_decode_time_seconds": stats.decode_seconds,
            "request_time_per_output_token_seconds": stats.decode_seconds / max(later_tokens, 1),
            "request_prompt_tokens": stats.prompt_tokens,
            "request_generation_tokens": stats.completion_tokens,
        }.items():
            self._of_replies[name].observe(value)

    def note_unfinished(self, count: int, reason: str) -> None:
        self._finished[reason] += count

    def _load(self) -> Iterator[str]:
        engine, gauge, counter = self._engine, self._labelled.gauge, self._labelled.counter
        scheduler, pages = engine.scheduler, engine.worker.pages
        yield gauge("vllm:num_requests_running", "Replies running", len(scheduler.running))
        yield gauge("vllm:num_requests_waiting", "Replies waiting", scheduler.count_waiting())
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield gauge(name, "The share of pages that replies hold", pages.held_share)
        # Without it, AIBrix's least-kv-cache routes at random.
        yield gauge("vllm:cpu_cache_usage_perc", "Always 0, since no page is swapped out", 0)
        yield gauge("outrider_idle_pages", "Pages kept only for the prefix cache", pages.idle)
        yield gauge(
            "vllm:cache_config_info",
            "The pool of pages",
            1,
            block_size=PAGE_TOKENS,
            num_gpu_blocks=pages.size,
            enable_prefix_caching=self._config.prefix_cache,
        )
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens, cached or not", engine.prompt_tokens),
            ("generation_tokens", "Tokens of replies", engine.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens", engine.prompt_tokens),
            ("prefix_cache_hits", "Cached prompt tokens", engine.cached_tokens),
            ("num_preemptions", "Replies paused for pages", scheduler.preemptions),
        ):
            yield counter(f"vllm:{name}_total", meaning, value)
        yield self._labelled.counters(
            "vllm:request_success_total", "Replies ended", "finished_reason", self._finished
        )

    def _drafts(self, out: Exposition, peer: str) -> Iterator[str]:
        tally, prefix = self.tally, f"{peer}spec_decode_num_"
        yield out.counter(f"{prefix}drafts_total", "Steps of a reply that had drafts", tally.drafts)
        yield out.counter(
            f"{prefix}draft_tokens_total", "Drafts verified", tally.verified_at.total()
        )
        for name, meaning, counts in (
            ("verified_tokens", "Drafts verified", tally.verified_at),
            ("accepted_tokens", "Drafts kept", tally.accepted_at),
        ):
            yield out.counter(f"{prefix}{name}_total", meaning, counts.total())
            yield out.counters(f"{prefix}{name}_per_pos_total", meaning, "position", counts)

    def _planner(self) -> Iterator[str]:
        tally, speculator, out = self.tally, self._engine.speculator, self._labelled
        for name, meaning, value in (
            ("steps", "Passes of the target model", tally.steps),
            ("guessed_tokens", "Guesses, verified or cut", tally.guessed),
            ("draft_seconds", "Drafting and planning", tally.draft_seconds),
            ("verify_seconds", "In the target model", tally.verify_seconds),
            ("estimated_plain_seconds", "The same tokens without drafts", tally.plain_seconds),
        ):
            yield out.counter(f"outrider_{name}_total", meaning, value)
        yield out.counters(
            "outrider_stood_down_total",
            "Steps of a reply with no draft",
            "reason",
            tally.stood_down,
        )
        for name, meaning, counts in (
            ("verified_tokens", "Drafts verified", tally.verified_by),
            ("accepted_tokens", "Drafts kept", tally.accepted_by),
            ("seconds", "Drafting", speculator.drafting_seconds),
            ("failures", "Errors and stalls", speculator.failures),
        ):
            yield out.counters(f"outrider_drafter_{name}_total", meaning, "drafter", counts)

    def _llama_cpp(self) -> Iterator[str]:
        engine, tally = self._engine, self.tally
        scheduler, pages = engine.scheduler, engine.worker.pages
        read, reading = engine.prompt_tokens - engine.cached_tokens, tally.prefill_seconds
        written, writing = engine.generated_tokens, tally.step_seconds.sum
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens that were not cached", read),
            ("prompt_seconds", "Time spent on prompts, summed over replies", reading),
            ("tokens_predicted", "Tokens of replies", written),
            ("tokens_predicted_seconds", "Time spent decoding, summed over replies", writing),
            ("n_decode", "Passes of the target model", tally.steps),
        ):
            yield self._bare.counter(f"llamacpp:{name}_total", meaning, value)
        for name, meaning, value in (
            ("requests_processing", "Replies running", len(scheduler.running)),
            ("requests_deferred", "Replies waiting", scheduler.count_waiting()),
            ("kv_cache_usage_ratio", "The share of pages in use", pages.held_share),
            ("prompt_tokens_seconds", "A prompt's mean rate", _ratio(read, reading)),
            ("predicted_tokens_seconds", "A reply's mean rate", _ratio(written, writing)),
            ("n_busy_slots_per_decode", "Mean batch", _ratio(tally.step_replies, tally.steps)),
            ("n_tokens_max", "The longest context so far", tally.longest_context),
        ):
            yield self._bare.gauge(f"llamacpp:{name}", meaning, value)


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0


def _encoded(*families: str) -> bytes:
    return "".join(families).encode(errors="replace")  # a model's path need not be UTF-8
