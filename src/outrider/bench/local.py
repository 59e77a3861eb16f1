"""Runs our own model as a contender: plain, speculative, or with a fixed draft length."""

import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from outrider.api.params import SamplingParams
from outrider.api.results import join_chunks
from outrider.bench.cases import Case, CaseBatch
from outrider.bench.profile import Instruments, Profiler
from outrider.bench.runs import BenchRun, TimedReply, ask_together
from outrider.service.service import Service


@dataclass(frozen=True)
class LocalContender:
    name: str
    service: Service
    params: SamplingParams
    instruments: Instruments | None = None

    def run(self, batch: CaseBatch) -> BenchRun:
        self.service.observe(profiler := Profiler(self.instruments) if self.instruments else None)
        before = self.service.stats().drafting_seconds["lookup"]
        replies = ask_together(self._ask, batch)
        return BenchRun(replies, self.service.stats().drafting_seconds["lookup"] - before, profiler)

    def _ask(self, case: Case) -> TimedReply:
        # Under a shared salt, lookup would copy the reply that another contender just gave.
        params = replace(self.params, cache_salt=uuid.uuid4().hex)
        started = time.perf_counter()
        outputs = self.service.generate([case.tokens], params)
        arrivals = [(output, time.perf_counter()) for output in outputs]
        completion = join_chunks([output.chunk for output, _ in arrivals])
        (first_output, first), (_, last) = arrivals[0], arrivals[-1]
        tokens = len(completion.token_ids)
        later_tokens = tokens - len(first_output.token_ids)
        rate = later_tokens / (last - first) if later_tokens else 0.0
        prefill_rate = len(case.tokens) / (first - started)
        return TimedReply(
            completion.text, max(tokens, 1), last - started, rate, completion, prefill_rate
        )


@dataclass(frozen=True)
class FixedLengthContender:
    """Forces one draft length during each of its runs, through the planner's length file."""

    speculative: LocalContender
    length: int
    length_file: Path

    @property
    def name(self) -> str:
        return f"fixed {self.length}"

    def run(self, batch: CaseBatch) -> BenchRun:
        self.length_file.write_text(f"force {self.length}\n")
        try:
            return self.speculative.run(batch)
        finally:
            self.length_file.write_text("auto\n")
