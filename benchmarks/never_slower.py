"""Times speculation against plain decoding where it is least likely to pay.

    python benchmarks/never_slower.py --prompts chat.jsonl --prompts edit.jsonl \\
        --long-prompts grounded.jsonl

Each figure is plain decoding's whole-request time over speculation's, so below 1 is a loss.
The exit status is 1 if a cell's median is below --floor, or if any reply changed.
"""

import argparse
import contextlib
import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from outrider.api.config import Config
from outrider.api.drafter import DraftRequest, Vocabulary
from outrider.api.errors import ConfigError, OutriderError
from outrider.api.params import SamplingParams
from outrider.bench.cases import batches_by_workload, encode
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.bench.local import LocalContender
from outrider.bench.runs import BenchRun, rotated
from outrider.bench.workloads import Prompt, Workload, read_workloads
from outrider.loading.loader import load
from outrider.service.service import Service
from outrider.system.progress import stage

CELLS = ("large-draft", "wrong-drafter", "hot", "concurrent", "long-prompt", "one-thread")
USELESS_HEAD = "useless-head"


class AlwaysWrong:
    """Offers a control character at every position, with no word on how likely it is."""

    def setup(self, vocabulary: Vocabulary) -> None:
        self._token = vocabulary.encode("\x01")[-1]

    def propose(self, request: DraftRequest) -> list[int]:
        return [self._token] * request.limit


@dataclass(frozen=True)
class Cell:
    config: Config
    params: SamplingParams
    files: list[Path]
    rounds: int
    concurrency: int = 1

    def read_prompts(self, name: str) -> list[Prompt]:
        needed = self.rounds * self.concurrency
        prompts = [p for workload in read_workloads(self.files, needed) for p in workload.prompts]
        if len(prompts) < needed:
            flag = "--long-prompts" if name == "long-prompt" else "--prompts"
            raise ConfigError(f"{name} needs {needed} prompts from {flag}, not {len(prompts)}")
        return prompts[:needed]


@dataclass(frozen=True)
class CellResult:
    cell: str
    whole_request_gain: Figure
    gains: list[float]
    total_time_gain: float
    replies: int
    identical_replies: int
    drafted_tokens: int
    accepted_tokens: int


def define_cells(arguments: argparse.Namespace) -> dict[str, Cell]:
    config = Config(model=arguments.model, draft=arguments.draft, threads=arguments.threads)
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0, seed=0)
    usual = Cell(config, params, arguments.prompts, arguments.rounds)
    swapped = replace(config, model=arguments.draft, draft=arguments.large_draft or arguments.model)
    # With nothing else to draft from, so that no gain can hide what the wrong drafts cost.
    misled = replace(config, draft="none", lookup=False, drafters=[AlwaysWrong()])
    five_tokens = replace(params, min_tokens=5, max_tokens=5)
    return {
        "large-draft": replace(usual, config=swapped),
        "wrong-drafter": replace(usual, config=misled),
        "hot": replace(usual, params=replace(params, temperature=1.5)),
        "concurrent": replace(usual, rounds=arguments.concurrent_rounds, concurrency=16),
        "long-prompt": replace(usual, params=five_tokens, files=arguments.long_prompts),
        "one-thread": replace(usual, config=replace(config, threads=1)),
        USELESS_HEAD: replace(usual, config=replace(config, draft=arguments.head, lookup=False)),
    }


def measure(name: str, cell: Cell, prompts: list[Prompt]) -> CellResult:
    """In a freshly loaded model, so that what the planner pays to learn is counted."""
    with contextlib.ExitStack() as stack:
        service = baseline = stack.enter_context(contextlib.closing(Service(load(cell.config))))
        if name == USELESS_HEAD:  # a request that opts out would still feed the head
            headless = replace(cell.config, speculation="off")
            baseline = stack.enter_context(contextlib.closing(Service(load(headless))))
        [batches] = batches_by_workload(
            service, [Workload(name, prompts)], cell.concurrency
        ).values()
        speculative = LocalContender("speculative", service, cell.params)
        plain = LocalContender("plain", baseline, replace(cell.params, speculation="off"))
        # Plain only: it brings the target's weights into memory, and tries no drafter.
        for contender in (plain, speculative):
            brief = replace(contender, params=SamplingParams(max_tokens=2, speculation="off"))
            brief.run([encode(service.prompts, Prompt("One, two,", "the warm-up"), raw=True)])
        runs: dict[str, list[BenchRun]] = {"speculative": [], "plain": []}
        with stage(name, len(batches)) as advance:
            for turn, batch in enumerate(batches):
                for contender in rotated([speculative, plain], turn):
                    runs[contender.name].append(contender.run(batch))
                advance(1)
    return compare(name, runs["plain"], runs["speculative"])


def compare(name: str, plain: list[BenchRun], fast: list[BenchRun]) -> CellResult:
    plain_seconds = [run.request_seconds for run in plain]
    fast_seconds = [run.request_seconds for run in fast]
    gains = [a / b for a, b in zip(plain_seconds, fast_seconds, strict=True)]
    stats = [reply.completion.stats for run in fast for reply in run.replies if reply.completion]
    return CellResult(
        cell=name,
        whole_request_gain=Figure.of(gains),
        gains=gains,
        total_time_gain=sum(plain_seconds) / sum(fast_seconds),
        replies=len(stats),
        identical_replies=sum(map(BenchRun.count_same, plain, fast)),
        drafted_tokens=sum(each.drafted_tokens for each in stats),
        accepted_tokens=sum(each.accepted_tokens for each in stats),
    )


def verdict(result: CellResult, floor: float) -> str:
    if result.identical_replies < result.replies:
        return "CHANGED"
    return "SLOWER" if result.whole_request_gain.median < floor else "ok"


def lines(results: list[CellResult], floor: float) -> list[str]:
    heading = ["Cell", "Median (range)", "First pair", "Total time", "Drafts kept", "Same", ""]
    rows = [
        [
            r.cell,
            f"{r.whole_request_gain:.2f}",
            f"{r.gains[0]:.2f}",
            f"{r.total_time_gain:.2f}",
            f"{r.accepted_tokens}/{r.drafted_tokens}",
            f"{r.identical_replies}/{r.replies}",
            verdict(r, floor),
        ]
        for r in results
    ]
    return table([heading, *rows])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    cells = (*CELLS, USELESS_HEAD)
    add("--cell", action="append", choices=cells, help="may be repeated (default: the first six)")
    add("--head", help=f"a random head, for {USELESS_HEAD}; heads/cost.py writes some")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--large-draft", help="what drafts for --draft in large-draft (default: --model)")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--prompts", type=Path, action="append", default=[], help="JSON lines; may be repeated")
    add("--long-prompts", type=Path, action="append", default=[], help="the same, for long-prompt")
    add("--rounds", type=int, default=6, help="pairs in a cell (default: %(default)s)")
    add("--concurrent-rounds", type=int, default=3, help="pairs of 16 (default: %(default)s)")
    add("--max-tokens", type=int, default=64, help="default: %(default)s")
    add("--floor", type=float, default=0.93, help="default: %(default)s")
    add("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.concurrent_rounds) < 1:
        parser.error("--rounds and --concurrent-rounds must be at least 1")
    if USELESS_HEAD in (arguments.cell or ()) and not arguments.head:
        parser.error(f"{USELESS_HEAD} needs --head")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    results = []
    try:
        cells = define_cells(arguments)
        prompts = {name: cells[name].read_prompts(name) for name in arguments.cell or CELLS}
        for name in prompts:
            results.append(measure(name, cells[name], prompts[name]))
            print(f"{name}: {results[-1].whole_request_gain:.2f}", file=sys.stderr)
    except OutriderError as error:
        sys.exit(f"error: {error}")
    if arguments.json:
        print(json.dumps([asdict(result) for result in results]))
    else:
        print("\n".join(lines(results, arguments.floor)))
    sys.exit(any(verdict(result, arguments.floor) != "ok" for result in results))


if __name__ == "__main__":
    main()
