"""Plain and speculative decoding of the same prompts, in turn, as a client sees them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from outrider.bench.figures import Figure
from outrider.bench.steps import seconds_of
from outrider.core.errors import ConfigError
from outrider.core.params import SamplingParams
from outrider.core.results import Completion, join_chunks
from outrider.service.service import Service

_READS_PER_SIDE = 5


@dataclass(frozen=True)
class DecodingResult:
    """Medians over the prompts. `share_of_read_rate` is a bare read's time over a plain token's."""

    workload: str
    prompts: int
    identical_replies: int
    drafted_tokens: int
    accepted_tokens: int
    plain_tokens_per_second: Figure
    speculative_tokens_per_second: Figure
    decode_gain: Figure
    whole_request_gain: Figure
    read_gigabytes_per_second: Figure
    share_of_read_rate: Figure


@dataclass(frozen=True)
class _Run:
    completion: Completion
    seconds: float
    rate: float


def measure_decoding(
    service: Service,
    workload: str,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    advance: Callable[[int], None],
) -> DecodingResult:
    plain, fast, reads = [], [], []
    for index, prompt in enumerate(prompts):
        # The two take turns to go first, so that a drifting machine favours neither.
        early = _run(service, prompt, params) if index % 2 else None
        read_times = _time_reads(service)
        baseline = _run(service, prompt, replace(params, speculation="off"))
        read_times += _time_reads(service)
        contender = early or _run(service, prompt, params)
        if baseline.rate and contender.rate:
            plain.append(baseline)
            fast.append(contender)
            reads.append(statistics.median(read_times))
        advance(1)
    if not plain:
        raise ConfigError(f"no reply in {workload} had a second token, so none can be timed")

    pairs = list(zip(plain, fast, strict=True))
    gigabytes = service.model.program.plan.streamed_size / 1e9
    return DecodingResult(
        workload=workload,
        prompts=len(pairs),
        identical_replies=sum(a.completion.token_ids == b.completion.token_ids for a, b in pairs),
        drafted_tokens=sum(run.completion.stats.drafted_tokens for run in fast),
        accepted_tokens=sum(run.completion.stats.accepted_tokens for run in fast),
        plain_tokens_per_second=Figure.of(run.rate for run in plain),
        speculative_tokens_per_second=Figure.of(run.rate for run in fast),
        decode_gain=Figure.of(b.rate / a.rate for a, b in pairs),
        whole_request_gain=Figure.of(a.seconds / b.seconds for a, b in pairs),
        read_gigabytes_per_second=Figure.of(gigabytes / read for read in reads),
        share_of_read_rate=Figure.of_ratios(reads, (1 / run.rate for run in plain)),
    )


def _time_reads(service: Service) -> list[float]:
    return [seconds_of(service.model.program.read_weights) for _ in range(_READS_PER_SIDE)]


def _run(service: Service, prompt: list[int], params: SamplingParams) -> _Run:
    started = time.perf_counter()
    arrivals = [(chunk, time.perf_counter()) for chunk in service.stream(prompt, params)]
    completion = join_chunks([chunk for chunk, _ in arrivals])
    (first_chunk, first), (_, last) = arrivals[0], arrivals[-1]
    later_tokens = len(completion.token_ids) - len(first_chunk.token_ids)
    return _Run(completion, last - started, later_tokens / (last - first) if later_tokens else 0.0)
