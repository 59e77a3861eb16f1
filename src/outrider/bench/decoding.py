"""Works out the figures of a workload from its rounds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from outrider.bench.figures import Figure
from outrider.bench.profile import StepProfile, profile_of
from outrider.bench.rounds import Lineup, Round
from outrider.bench.runs import BenchRun, Contender

Rate = Callable[[BenchRun], float]
_DECODING, _PREFILL, _TOTAL = map(attrgetter, ("rate", "prefill_rate", "total_rate"))


@dataclass(frozen=True)
class RivalResult:
    """Gains are over our plain decoding. A lead is our speculation's speed over this rival's.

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
    """Medians over the batches. `share_of_read_rate` is a bare read's time over a plain token's.

    `gain_limit` is the most tokens a step of any reply in a batch, which no gain in decoding can
    exceed. Without gauges, the machine's three limits are None and there are no profiles.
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
    fixed: list[RivalResult]
    best_fixed: RivalResult | None
    against: list[RivalResult]


def summarize(workload: str, lineup: Lineup, rounds: Sequence[Round]) -> DecodingResult | None:
    """None if no reply had a second token, so that there was no decoding to time."""

    def runs_of(contender: Contender) -> list[BenchRun]:
        return [each.runs[contender.name] for each in rounds]

    plain, fast = runs_of(lineup.plain), runs_of(lineup.speculative)
    if not (decode_gain := _ratio(_DECODING, fast, plain)):
        return None
    stats = [reply.completion.stats for run in fast for reply in run.replies if reply.completion]
    steps = sum(each.speculation.steps for each in stats)
    tokens = sum(each.speculation.steps * each.speculation.tokens_per_step for each in stats)
    gauges, reads = lineup.gauges, [each.read_seconds for each in rounds]
    gigabytes = gauges.weight_bytes / 1e9 if gauges else 0.0
    peaks = [each.peak_products_per_second for each in rounds]
    fixed = [_rival(each.name, runs_of(each), plain, fast) for each in lineup.fixed]
    return DecodingResult(
        workload=workload,
        prompts=len(stats),
        reply_tokens=sum(run.tokens for run in fast),
        identical_replies=sum(map(BenchRun.count_same, plain, fast)),
        drafted_tokens=sum(each.drafted_tokens for each in stats),
        accepted_tokens=sum(each.accepted_tokens for each in stats),
        tokens_per_step=tokens / steps if steps else 1.0,
        gain_limit=Figure.of(_most_tokens_per_step(run) for run in fast if run.rate),
        stood_down=dict(sum((Counter(s.speculation.stood_down) for s in stats), Counter[str]())),
        plain_tokens_per_second=Figure.of(run.rate for run in plain if run.rate),
        speculative_tokens_per_second=Figure.of(run.rate for run in fast if run.rate),
        decode_gain=decode_gain,
        whole_request_gain=_whole_request_ratio(fast, plain),
        read_gigabytes_per_second=_figure(gigabytes / read for read in reads if read),
        share_of_read_rate=_figure(
            read * run.rate for read, run in zip(reads, plain, strict=True) if read
        ),
        peak_gigaproducts_per_second=_figure(peak / 1e9 for peak in peaks if peak),
        prefill_tokens_per_second=_rate(_PREFILL, fast),
        total_tokens_per_second=_rate(_TOTAL, fast),
        profiles={
            name: profile
            for name, runs in (("plain", plain), ("speculative", fast))
            if gauges and (profile := profile_of([r.profiler for r in runs if r.profiler], gauges))
        },
        fixed=fixed,
        best_fixed=min(fixed, key=_median_lead, default=None),
        against=[_rival(each.name, runs_of(each), plain, fast) for each in lineup.servers],
    )


def _rival(
    name: str, runs: list[BenchRun], plain: list[BenchRun], fast: list[BenchRun]
) -> RivalResult:
    return RivalResult(
        name=name,
        identical_replies=sum(map(BenchRun.count_same, plain, runs)),
        reply_tokens=sum(run.tokens for run in runs),
        tokens_per_second=_rate(_DECODING, runs),
        decode_gain=_ratio(_DECODING, runs, plain),
        whole_request_gain=_whole_request_ratio(runs, plain),
        decode_lead=_ratio(_DECODING, fast, runs),
        whole_request_lead=_whole_request_ratio(fast, runs),
        prefill_tokens_per_second=_rate(_PREFILL, runs),
        prefill_lead=_ratio(_PREFILL, fast, runs),
        total_tokens_per_second=_rate(_TOTAL, runs),
        total_lead=_ratio(_TOTAL, fast, runs),
    )


def _most_tokens_per_step(run: BenchRun) -> float:
    return max(r.completion.stats.speculation.tokens_per_step for r in run.replies if r.completion)


def _median_lead(rival: RivalResult) -> float:
    return rival.decode_lead.median if rival.decode_lead else math.inf


def _figure(samples: Iterable[float]) -> Figure | None:
    """A sample of 0 is one that could not be taken."""
    known = list(filter(None, samples))
    return Figure.of(known) if known else None


def _rate(rate: Rate, runs: list[BenchRun]) -> Figure | None:
    return _figure(map(rate, runs))


def _ratio(rate: Rate, runs: list[BenchRun], baselines: list[BenchRun]) -> Figure | None:
    pairs = zip(map(rate, runs), map(rate, baselines), strict=True)
    return _figure(a / b for a, b in pairs if b)


def _whole_request_ratio(runs: list[BenchRun], baselines: list[BenchRun]) -> Figure:
    return Figure.of_ratios(
        (run.seconds_per_token for run in baselines), (run.seconds_per_token for run in runs)
    )
