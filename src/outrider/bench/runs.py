"""Times replies as a client sees them. In a round, each setup (contender) runs the same batch."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Protocol

from outrider.api.errors import starting_threads
from outrider.api.results import Completion
from outrider.backends.cpu.gauges import Gauges
from outrider.bench.cases import Case, CaseBatch
from outrider.bench.profile import Profiler

_READS_PER_SIDE = 3


@dataclass(frozen=True)
class TimedReply:
    """Times one reply. Its decode `rate` and its `prefill_rate` are 0 if they cannot be told."""

    text: str
    tokens: int
    seconds: float
    rate: float
    completion: Completion | None = None  # Only our own model gives one.
    prefill_rate: float = 0.0

    def same_as(self, other: "TimedReply") -> bool:
        if self.completion and other.completion:
            return self.completion.token_ids == other.completion.token_ids
        return self.text == other.text


@dataclass(frozen=True)
class BenchRun:
    """Holds one contender's replies to one batch."""

    replies: Sequence[TimedReply]
    lookup_seconds: float = 0.0
    profiler: Profiler | None = None

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def request_seconds(self) -> float:
        return statistics.fmean(reply.seconds for reply in self.replies)

    @property
    def seconds_per_token(self) -> float:
        """Return the end-to-end time a token, which is comparable across lengths of reply."""
        return self.request_seconds / statistics.fmean(reply.tokens for reply in self.replies)

    @property
    def wall_seconds(self) -> float:
        return max(reply.seconds for reply in self.replies)

    @property
    def rate(self) -> float:
        return statistics.fmean([reply.rate for reply in self.replies if reply.rate] or [0.0])

    @property
    def prefill_rate(self) -> float:
        """Return 0 for several requests at once, since their prefills wait for each other."""
        return self.replies[0].prefill_rate if len(self.replies) == 1 else 0.0

    @property
    def total_rate(self) -> float:
        """Return the throughput: all the replies' tokens over the whole time, prefill included."""
        return self.tokens / self.wall_seconds

    def count_same(self, other: "BenchRun") -> int:
        return sum(a.same_as(b) for a, b in zip(self.replies, other.replies, strict=True))


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, batch: CaseBatch) -> BenchRun: ...


def rotated(contenders: Sequence[Contender], turn: int) -> list[Contender]:
    """Let each contender go first in turn, so that a machine whose speed drifts favours none."""
    first = turn % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def ask_together(ask: Callable[[Case], TimedReply], batch: CaseBatch) -> list[TimedReply]:
    """Ask on a pool of daemon threads: an executor would make Ctrl-C wait for a stalled server."""
    if len(batch) == 1:
        return [ask(batch[0])]
    with starting_threads():
        pool = ThreadPool(len(batch))
    with pool:
        return pool.map(ask, batch, chunksize=1)


@dataclass(frozen=True)
class Lineup:
    """Lists the contenders. Only the CPU back end has `gauges`, which measure its limits."""

    gauges: Gauges | None
    plain: Contender
    speculative: Contender
    fixed: Sequence[Contender] = ()
    servers: Sequence[Contender] = ()


@dataclass(frozen=True)
class Round:
    """Holds each contender's run of one batch, and the hardware's limits around the plain run."""

    runs: dict[str, BenchRun]
    read_seconds: float | None = None
    peak_products_per_second: float | None = None


def play_round(lineup: Lineup, batch: CaseBatch, turn: int) -> Round:
    def gauge_limits() -> None:
        if gauges := lineup.gauges:
            for _ in range(_READS_PER_SIDE):
                reads.append(gauges.read_seconds())
                peaks.append(gauges.peak_products_per_second())

    everyone = [lineup.plain, lineup.speculative, *lineup.fixed, *lineup.servers]
    runs, reads, peaks = {}, list[float](), list[float]()
    for contender in rotated(everyone, turn):
        if contender is lineup.plain:
            gauge_limits()
        runs[contender.name] = contender.run(batch)
        if contender is lineup.plain:
            gauge_limits()
    return Round(runs, statistics.median(reads), max(peaks)) if reads else Round(runs)
