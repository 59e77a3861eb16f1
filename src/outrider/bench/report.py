"""Runs the measurements, and gathers their results."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from outrider.api.errors import ConfigError
from outrider.bench.cases import CaseBatch, encode
from outrider.bench.decoding import DecodingResult, summarize
from outrider.bench.local import LocalContender
from outrider.bench.runs import BenchRun, Lineup, play_round
from outrider.bench.steps import FEW_ROWS, MANY_ROWS, StepCost, measure_steps
from outrider.bench.workloads import Prompt
from outrider.system.machine import processor_name
from outrider.system.progress import stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """Holds all results. `lookup_share` is n-gram lookup's share of the speculative runs' time."""

    model: str
    processor: str
    setup: list[str]
    concurrency: int
    steps: list[StepCost]
    decoding: list[DecodingResult]
    lookup_share: float
    draft_pass: StepCost | None = None


def run_benchmark(
    ours: LocalContender, lineup: Lineup, workloads: Mapping[str, Sequence[CaseBatch]]
) -> Report:
    service = ours.service
    with stage("Timing forward passes"):
        steps, draft_pass = measure_steps(service.model, FEW_ROWS if lineup.gauges else MANY_ROWS)
        # The first request is slower whichever contender makes it, so an untimed one goes before.
        brief = replace(ours, params=replace(ours.params, max_tokens=8))
        brief.run([encode(service.prompts, Prompt("One, two,", "the warm-up"), raw=True)])
    turns = itertools.count()
    results: list[DecodingResult] = []
    speculative_runs: list[BenchRun] = []
    for name, batches in workloads.items():
        rounds = []
        with stage(f"Decoding {name}", len(batches)) as advance:
            for batch in batches:
                rounds.append(play_round(lineup, batch, next(turns)))
                advance(1)
        speculative_runs += [each.runs[lineup.speculative.name] for each in rounds]
        if result := summarize(name, lineup, rounds):
            results.append(result)
        else:
            logger.warning("%s is left out: none of its replies had a second token", name)
    if not results:
        raise ConfigError("no reply had a second token, so there is no decoding to time")
    lookup_seconds = sum(run.lookup_seconds for run in speculative_runs)
    return Report(
        model=service.model.config.model,
        processor=processor_name() if lineup.gauges else service.model.plan.runs_on,
        setup=service.summary(),
        concurrency=len(speculative_runs[0].replies),
        steps=steps,
        decoding=results,
        lookup_share=lookup_seconds / sum(run.wall_seconds for run in speculative_runs),
        draft_pass=draft_pass,
    )
