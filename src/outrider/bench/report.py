"""Runs the measurements, and lays them out as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.bench.decoding import DecodingResult, measure_decoding
from outrider.bench.steps import StepCost, measure_steps
from outrider.bench.workloads import Workload
from outrider.core.machine import processor_name
from outrider.core.params import SamplingParams
from outrider.core.progress import stage
from outrider.service.service import Service


@dataclass(frozen=True)
class Report:
    processor: str
    setup: list[str]
    steps: list[StepCost]
    decoding: list[DecodingResult]

    def lines(self) -> list[str]:
        lines = [f"{self.processor}; each figure is a median (lowest to highest)", ""]
        lines.append(f"{'Rows in a step':<16}{'Milliseconds':<28}One-row steps")
        for step in self.steps:
            lines.append(f"{step.rows:<16}{f'{step.milliseconds:.1f}':<28}{step.one_row_steps:.2f}")
        for result in self.decoding:
            lines += [
                "",
                f"{result.workload}: {result.identical_replies} of {result.prompts} replies "
                f"identical, {result.accepted_tokens} of {result.drafted_tokens} drafts accepted",
                f"  Bare read of the weights, GB/s  {result.read_gigabytes_per_second:.1f}",
                f"  Plain, share of that rate       {result.share_of_read_rate:.0%}",
                f"  Plain, tokens/s                 {result.plain_tokens_per_second:.1f}",
                f"  Speculative, tokens/s           {result.speculative_tokens_per_second:.1f}",
                f"  Gain in decoding                {result.decode_gain:.2f}",
                f"  Gain over the whole request     {result.whole_request_gain:.2f}",
            ]
        return lines


def run_benchmark(
    service: Service, workloads: Sequence[Workload], params: SamplingParams
) -> Report:
    # All encoded first, so that a bad prompt is refused now and not minutes in.
    encoded = [(w.name, list(map(service.prompts.encode_chat, w.conversations))) for w in workloads]
    with stage("Timing steps"):
        steps = measure_steps(service.model)
    results = []
    for name, prompts in encoded:
        with stage(f"Decoding {name}", len(prompts)) as advance:
            results.append(measure_decoding(service, name, prompts, params, advance))
    return Report(processor_name(), service.summary(), steps, results)
