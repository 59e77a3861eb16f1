"""Works out a workload's results from its rounds. The fields are the keys of `bench --json`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from outrider.bench.figures import Figure
from outrider.bench.profile import StepProfile, profile_of
from outrider.bench.runs import BenchRun, Contender, Lineup, Round

Rate = Callable[[BenchRun], float]
_DECODING, _PREFILL, _TOTAL = map(attrgetter, ("rate", "prefill_rate", "total_rate"))


@dataclass(frozen=True)
class ContenderResult:
    """Compares a fixed draft length, or another server, with our own runs.

    A gain is its speedup over our plain decoding, and a lead is our speculation's speedup over it.
    The decoding and prefill figures are None for a server whose replies each came in one piece.
    """

    name: str
    identical_replies: int
    reply_tokens: int
    tokens_per_second: Figure | None
    decode_gain: Figure | None
    whole_request_gain: Figure
    decode_lead: Figure | None
    whole_request_lead: Figure
    prefill_tokens_per_second: Figure | None
    prefill_lead: Figure | None
    total_tokens_per_second: Figure | None
    total_lead: Figure | None


@dataclass(frozen=True)
class DecodingResult:
    """Gives one workload's medians. On a GPU, it has no profiles and no hardware limits.

    `share_of_read_rate` is the share of the memory bandwidth that plain decoding reaches.
    `gain_limit` is the best tokens a step of any reply in a batch, which bounds the speedup.
    """

    workload: str
    prompts: int
    reply_tokens: int
    identical_replies: int
    drafted_tokens: int
    accepted_tokens: int
    tokens_per_step: float
    gain_limit: Figure
    stood_down: dict[str, int]
    plain_tokens_per_second: Figure
    speculative_tokens_per_second: Figure
    decode_gain: Figure
    whole_request_gain: Figure
    read_gigabytes_per_second: Figure | None
    share_of_read_rate: Figure | None
    peak_gigaproducts_per_second: Figure | None
    prefill_tokens_per_second: Figure | None
    total_tokens_per_second: Figure | None
    profiles: dict[str, StepProfile]
    fixed: list[ContenderResult]
    best_fixed: ContenderResult | None
    against: list[ContenderResult]


def summarize(workload: str, lineup: Lineup, rounds: Sequence[Round]) -> DecodingResult | None:
    """Return None if no reply had a second token, so that there was no decoding to time."""

    def runs_of(contender: Contender) -> list[BenchRun]:
        return [each.runs[contender.name] for each in rounds]

    plain, speculative = runs_of(lineup.plain), runs_of(lineup.speculative)
    if not (decode_gain := _ratio(_DECODING, speculative, plain)):
        return None
    stats = [
        reply.completion.stats for run in speculative for reply in run.replies if reply.completion
    ]
    steps = sum(each.speculation.steps for each in stats)
    tokens = sum(each.speculation.steps * each.speculation.tokens_per_step for each in stats)
    gauges, reads = lineup.gauges, [each.read_seconds for each in rounds]
    gigabytes = gauges.weight_bytes / 1e9 if gauges else 0.0
    peaks = [each.peak_products_per_second for each in rounds]
    fixed = [_compare(each.name, runs_of(each), plain, speculative) for each in lineup.fixed]
    return DecodingResult(
        workload=workload,
        prompts=len(stats),
        reply_tokens=sum(run.tokens for run in speculative),
        identical_replies=sum(map(BenchRun.count_same, plain, speculative)),
        drafted_tokens=sum(each.drafted_tokens for each in stats),
        accepted_tokens=sum(each.accepted_tokens for each in stats),
        tokens_per_step=tokens / steps if steps else 1.0,
        gain_limit=Figure.of(_most_tokens_per_step(run) for run in speculative if run.rate),
        stood_down=dict(sum((Counter(s.speculation.stood_down) for s in stats), Counter[str]())),
        plain_tokens_per_second=Figure.of(run.rate for run in plain if run.rate),
        speculative_tokens_per_second=Figure.of(run.rate for run in speculative if run.rate),
        decode_gain=decode_gain,
        whole_request_gain=_whole_request_ratio(speculative, plain),
        read_gigabytes_per_second=_figure(gigabytes / read for read in reads if read),
        share_of_read_rate=_figure(
            read * run.rate for read, run in zip(reads, plain, strict=True) if read
        ),
        peak_gigaproducts_per_second=_figure(peak / 1e9 for peak in peaks if peak),
        prefill_tokens_per_second=_figure(map(_PREFILL, speculative)),
        total_tokens_per_second=_figure(map(_TOTAL, speculative)),
        profiles={
            name: profile
            for name, runs in (("plain", plain), ("speculative", speculative))
            if (profile := profile_of([run.profiler for run in runs if run.profiler]))
        },
        fixed=fixed,
        best_fixed=min(fixed, key=_median_lead, default=None),
        against=[_compare(each.name, runs_of(each), plain, speculative) for each in lineup.servers],
    )


def _compare(
    name: str, runs: list[BenchRun], plain: list[BenchRun], speculative: list[BenchRun]
) -> ContenderResult:
    return ContenderResult(
        name=name,
        identical_replies=sum(map(BenchRun.count_same, plain, runs)),
        reply_tokens=sum(run.tokens for run in runs),
        tokens_per_second=_figure(map(_DECODING, runs)),
        decode_gain=_ratio(_DECODING, runs, plain),
        whole_request_gain=_whole_request_ratio(runs, plain),
        decode_lead=_ratio(_DECODING, speculative, runs),
        whole_request_lead=_whole_request_ratio(speculative, runs),
        prefill_tokens_per_second=_figure(map(_PREFILL, runs)),
        prefill_lead=_ratio(_PREFILL, speculative, runs),
        total_tokens_per_second=_figure(map(_TOTAL, runs)),
        total_lead=_ratio(_TOTAL, speculative, runs),
    )


def _most_tokens_per_step(run: BenchRun) -> float:
    return max(r.completion.stats.speculation.tokens_per_step for r in run.replies if r.completion)


def _median_lead(other: ContenderResult) -> float:
    return other.decode_lead.median if other.decode_lead else math.inf


def _figure(samples: Iterable[float]) -> Figure | None:
    """Summarize the samples, without those of 0, which could not be taken."""
    known = list(filter(None, samples))
    return Figure.of(known) if known else None


def _ratio(rate: Rate, runs: list[BenchRun], baselines: list[BenchRun]) -> Figure | None:
    pairs = zip(map(rate, runs), map(rate, baselines), strict=True)
    return _figure(a / b for a, b in pairs if b)


def _whole_request_ratio(runs: list[BenchRun], baselines: list[BenchRun]) -> Figure:
    pairs = zip(runs, baselines, strict=True)
    return Figure.of(base.seconds_per_token / run.seconds_per_token for run, base in pairs)
