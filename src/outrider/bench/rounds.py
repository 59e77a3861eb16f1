"""Runs a round, in which every contender gets the same batch in turn."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.backends.cpu.gauges import Gauges
from outrider.bench.cases import CaseBatch
from outrider.bench.local import LocalContender
from outrider.bench.runs import BenchRun, Contender, rotated

_READS_PER_SIDE = 3


@dataclass(frozen=True)
class Lineup:
    """Lists the contenders. Only the CPU back end has `gauges`, which measure its limits."""

    gauges: Gauges | None
    plain: LocalContender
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

    everyone: list[Contender] = [lineup.plain, lineup.speculative, *lineup.fixed, *lineup.servers]
    runs, reads, peaks = {}, list[float](), list[float]()
    for contender in rotated(everyone, turn):
        if contender is lineup.plain:
            gauge_limits()
        runs[contender.name] = contender.run(batch)
        if contender is lineup.plain:
            gauge_limits()
    return Round(runs, statistics.median(reads), max(peaks)) if reads else Round(runs)
