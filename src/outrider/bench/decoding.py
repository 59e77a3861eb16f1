"""Gives every contender the same batches in turn, and works out the figures of a workload."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.bench.cases import Batch
from outrider.bench.figures import Figure
from outrider.bench.local import LocalContender
from outrider.bench.runs import Contender, Run, rotated
from outrider.bench.steps import seconds_of

_READS_PER_SIDE = 5


@dataclass(frozen=True)
class Lineup:
    plain: LocalContender
    speculative: Contender
    fixed: Sequence[Contender] = ()
    servers: Sequence[Contender] = ()


@dataclass(frozen=True)
class Round:
    """Each contender's run of one batch, and a bare read of the weights around the plain run."""

    runs: dict[str, Run]
    read_seconds: float


@dataclass(frozen=True)
class RivalResult:
    """Gains are over our plain decoding. A lead is our speculation's speed over this rival's.

    The decoding figures are None for a server whose replies each came in one piece.
    """

    name: str
    identical_replies: int
    tokens_per_second: Figure | None
    decode_gain: Figure | None
    whole_request_gain: Figure
    decode_lead: Figure | None
    whole_request_lead: Figure


@dataclass(frozen=True)
class DecodingResult:
    """Medians over the batches. `share_of_read_rate` is a bare read's time over a plain token's."""

    workload: str
    prompts: int
    identical_replies: int
    drafted_tokens: int
    accepted_tokens: int
    tokens_per_step: float
    stood_down: dict[str, int]
    plain_tokens_per_second: Figure
    speculative_tokens_per_second: Figure
    decode_gain: Figure
    whole_request_gain: Figure
    read_gigabytes_per_second: Figure
    share_of_read_rate: Figure
    fixed: list[RivalResult]
    best_fixed: RivalResult | None
    against: list[RivalResult]


def play_round(lineup: Lineup, batch: Batch, turn: int) -> Round:
    def time_reads() -> list[float]:
        read = lineup.plain.service.model.program.read_weights
        return [seconds_of(read) for _ in range(_READS_PER_SIDE)]

    everyone: list[Contender] = [lineup.plain, lineup.speculative, *lineup.fixed, *lineup.servers]
    runs, reads = {}, []
    for contender in rotated(everyone, turn):
        if contender is lineup.plain:
            reads += time_reads()
        runs[contender.name] = contender.run(batch)
        if contender is lineup.plain:
            reads += time_reads()
    return Round(runs, statistics.median(reads))


def summarize(workload: str, lineup: Lineup, rounds: Sequence[Round]) -> DecodingResult | None:
    """None if no reply had a second token, so that there was no decoding to time."""

    def runs_of(contender: Contender) -> list[Run]:
        return [each.runs[contender.name] for each in rounds]

    plain, fast = runs_of(lineup.plain), runs_of(lineup.speculative)
    if not (decode_gain := _decode_ratio(fast, plain)):
        return None
    stats = [reply.completion.stats for run in fast for reply in run.replies if reply.completion]
    steps = sum(each.speculation.steps for each in stats)
    tokens = sum(each.speculation.steps * each.speculation.tokens_per_step for each in stats)
    reads = [each.read_seconds for each in rounds]
    gigabytes = lineup.plain.service.model.program.plan.streamed_size / 1e9
    fixed = [_rival(each.name, runs_of(each), plain, fast) for each in lineup.fixed]
    return DecodingResult(
        workload=workload,
        prompts=len(stats),
        identical_replies=sum(map(Run.count_same, plain, fast)),
        drafted_tokens=sum(each.drafted_tokens for each in stats),
        accepted_tokens=sum(each.accepted_tokens for each in stats),
        tokens_per_step=tokens / steps if steps else 1.0,
        stood_down=dict(sum((Counter(s.speculation.stood_down) for s in stats), Counter[str]())),
        plain_tokens_per_second=Figure.of(run.rate for run in plain if run.rate),
        speculative_tokens_per_second=Figure.of(run.rate for run in fast if run.rate),
        decode_gain=decode_gain,
        whole_request_gain=_whole_request_ratio(fast, plain),
        read_gigabytes_per_second=Figure.of(gigabytes / read for read in reads),
        share_of_read_rate=Figure.of(
            read * run.rate for read, run in zip(reads, plain, strict=True) if run.rate
        ),
        fixed=fixed,
        best_fixed=min(fixed, key=_median_lead, default=None),
        against=[_rival(each.name, runs_of(each), plain, fast) for each in lineup.servers],
    )


def _rival(name: str, runs: list[Run], plain: list[Run], fast: list[Run]) -> RivalResult:
    rates = [run.rate for run in runs if run.rate]
    return RivalResult(
        name=name,
        identical_replies=sum(map(Run.count_same, plain, runs)),
        tokens_per_second=Figure.of(rates) if rates else None,
        decode_gain=_decode_ratio(runs, plain),
        whole_request_gain=_whole_request_ratio(runs, plain),
        decode_lead=_decode_ratio(fast, runs),
        whole_request_lead=_whole_request_ratio(fast, runs),
    )


def _median_lead(rival: RivalResult) -> float:
    return rival.decode_lead.median if rival.decode_lead else math.inf


def _decode_ratio(runs: list[Run], baselines: list[Run]) -> Figure | None:
    ratios = [a.rate / b.rate for a, b in zip(runs, baselines, strict=True) if a.rate and b.rate]
    return Figure.of(ratios) if ratios else None


def _whole_request_ratio(runs: list[Run], baselines: list[Run]) -> Figure:
    return Figure.of_ratios(
        (run.seconds_per_token for run in baselines), (run.seconds_per_token for run in runs)
    )
