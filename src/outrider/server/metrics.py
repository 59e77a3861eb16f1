"""Prometheus metrics: vLLM's names, which routers and dashboards know, and the planner's own."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from outrider.core.batch import PAGE_TOKENS
from outrider.engine.job import Ending
from outrider.service.service import Service
from outrider.speculation.step import Step

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_TOKENS = tuple(first * 10**power for power in range(6) for first in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From queueing to the first token",
    "inter_token_latency_seconds": "Between two steps of a reply, which may bring several tokens",
    "e2e_request_latency_seconds": "From queueing to the last token",
    "request_queue_time_seconds": "From queueing to admission",
    "request_inference_time_seconds": "From admission to the last token",
    "request_prefill_time_seconds": "From admission to the first token",
    "request_decode_time_seconds": "From the first token to the last",
    "request_time_per_output_token_seconds": "Decoding time over the tokens after the first",
    "request_prompt_tokens": "Tokens in a reply's prompt",
    "request_generation_tokens": "Tokens in a reply",
}


class Metrics:
    """The engine's thread adds up plain numbers, and a scrape turns them into metrics."""

    def __init__(self, service: Service) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service, self._engine = service, service.loop.engine
        self._labels = {"model_name": service.model.config.name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._histograms = {name: self._histogram(name) for name in _HISTOGRAMS}
        self._finished = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self._totals: dict[str, float] = dict.fromkeys(
            ("steps", "drafts", "guessed", "draft_seconds", "verify_seconds", "plain_seconds"), 0
        )
        positions = range(service.model.speculation.max_draft_tokens)
        self._verified_at, self._accepted_at = (Counter(dict.fromkeys(positions, 0)) for _ in "va")
        self._verified_by, self._accepted_by = Counter[str](), Counter[str]()
        self._stood_down = Counter[str]()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._engine.observer = self._note_step

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def note_ending(self, ending: Ending, reason: str) -> None:
        stats, queued = ending.stats, ending.queue_seconds
        total, later_tokens = (
            stats.prefill_seconds + stats.decode_seconds,
            stats.completion_tokens - 1,
        )
        self._finished[reason] += 1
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
            self._histograms[name].observe(value)

    def note_unfinished(self, count: int, reason: str) -> None:
        self._finished[reason] += count

    def collect(self) -> Iterator[Metric]:
        yield from self._load_metrics()
        yield from self._speculation_metrics()

    def _note_step(self, step: Step) -> None:
        totals, seconds = self._totals, time.perf_counter() - step.started
        totals["steps"] += 1
        totals["draft_seconds"] += step.draft_seconds
        totals["verify_seconds"] += step.verify_seconds
        decoding = [bid for bid in step.bids if bid.decoding]
        kept_each = sum(bid.accepted for bid in decoding) / len(step.bids)
        totals["plain_seconds"] += step.plain_seconds + kept_each * step.plain_token_seconds
        for bid in decoding:
            self._histograms["inter_token_latency_seconds"].observe(seconds)
            totals["guessed"] += len(bid.guesses)
            totals["drafts"] += bid.verified > 0
            if not bid.verified:
                self._stood_down[bid.reason.value] += 1
            for position, guess in enumerate(bid.guesses[: bid.verified]):
                self._verified_at[position] += 1
                self._verified_by[guess.drafter] += 1
                self._accepted_at[position] += position < bid.accepted
                self._accepted_by[guess.drafter] += position < bid.accepted

    def _load_metrics(self) -> Iterator[Metric]:
        engine, counter = self._engine, self._counter
        scheduler, pages = engine.scheduler, engine.runner.pages
        yield self._gauge("vllm:num_requests_running", "Replies running", len(scheduler.running))
        yield self._gauge("vllm:num_requests_waiting", "Replies waiting", scheduler.count_waiting())
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield self._gauge(
                name, "The share of pages that replies hold", 1 - pages.free / pages.size
            )
        yield self._gauge("outrider_idle_pages", "Pages kept only for the prefix cache", pages.idle)
        yield self._gauge(
            "vllm:cache_config_info",
            "The pool of pages",
            1,
            block_size=str(PAGE_TOKENS),
            num_gpu_blocks=str(pages.size),
            enable_prefix_caching=str(self._service.model.config.prefix_cache),
        )
        yield counter("vllm:prompt_tokens", "Prompt tokens, cached or not", engine.prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens of replies", engine.generated_tokens)
        yield counter("vllm:prefix_cache_queries", "Prompt tokens", engine.prompt_tokens)
        yield counter("vllm:prefix_cache_hits", "Cached prompt tokens", engine.cached_tokens)
        yield counter("vllm:num_preemptions", "Replies paused for pages", scheduler.preemptions)
        yield self._by("finished_reason", "vllm:request_success", "Replies ended", self._finished)

    def _speculation_metrics(self) -> Iterator[Metric]:
        totals, speculator, counter, by = (
            self._totals,
            self._engine.speculator,
            self._counter,
            self._by,
        )
        verified, accepted = self._verified_at, self._accepted_at
        prefix = "vllm:spec_decode_num_"
        yield counter(f"{prefix}drafts", "Steps of a reply that had drafts", totals["drafts"])
        yield counter(f"{prefix}draft_tokens", "Drafts verified", verified.total())
        yield counter(f"{prefix}verified_tokens", "Drafts verified", verified.total())
        yield counter(f"{prefix}accepted_tokens", "Drafts kept", accepted.total())
        yield by("position", f"{prefix}verified_tokens_per_pos", "Drafts verified", verified)
        yield by("position", f"{prefix}accepted_tokens_per_pos", "Drafts kept", accepted)
        yield counter("outrider_steps", "Passes of the target model", totals["steps"])
        yield counter("outrider_guessed_tokens", "Guesses, verified or cut", totals["guessed"])
        yield counter("outrider_draft_seconds", "Drafting and planning", totals["draft_seconds"])
        yield counter("outrider_verify_seconds", "In the target model", totals["verify_seconds"])
        yield counter(
            "outrider_estimated_plain_seconds",
            "An estimate of what the same tokens would have taken without drafts",
            totals["plain_seconds"],
        )
        yield by(
            "reason", "outrider_stood_down", "Steps of a reply without drafts", self._stood_down
        )
        yield by(
            "drafter", "outrider_drafter_verified_tokens", "Drafts verified", self._verified_by
        )
        yield by("drafter", "outrider_drafter_accepted_tokens", "Drafts kept", self._accepted_by)
        yield by("drafter", "outrider_drafter_seconds", "Drafting", speculator.drafting_seconds)
        yield by("drafter", "outrider_drafter_failures", "Errors and stalls", speculator.failures)

    def _histogram(self, name: str) -> Histogram:
        family = Histogram(
            f"vllm:{name}",
            _HISTOGRAMS[name],
            list(self._labels),
            buckets=_TOKENS if name.endswith("tokens") else _SECONDS,
            registry=self._registry,
        )
        return family.labels(**self._labels)

    def _gauge(self, name: str, meaning: str, value: float, **more_labels: str) -> Metric:
        labels = self._labels | more_labels
        family = GaugeMetricFamily(name, meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _by(self, label: str, name: str, meaning: str, counts: Mapping[Any, float]) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=[*self._labels, label])
        for key, value in dict(counts).items():  # a copy, since the engine goes on counting
            family.add_metric([*self._labels.values(), str(key)], value)
        return family
