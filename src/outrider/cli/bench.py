"""The `bench` command: its flags and its body."""

import argparse
import contextlib
import dataclasses
import json
import sys
from pathlib import Path

from outrider.cli.options import add_sampling_options, config_from, params_from
from outrider.core.errors import ConfigError


def add_bench_options(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "--prompts",
        type=Path,
        action="append",
        metavar="FILE",
        help='JSON lines with "messages"; may be repeated (default: a few built in)',
    )
    bench.add_argument(
        "--count", type=int, default=10, metavar="N", help="prompts from each file (default: 10)"
    )
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_sampling_options(bench, max_tokens=128)


def run_bench(arguments: argparse.Namespace) -> None:
    # Slow to import, so not for --help.
    from outrider.bench.report import run_benchmark
    from outrider.bench.workloads import built_in_workloads, read_workload
    from outrider.service.loader import load
    from outrider.service.service import Service

    params = dataclasses.replace(params_from(arguments), seed=arguments.seed or 0)
    if arguments.count < 1:
        raise ConfigError(f"--count must be at least 1, not {arguments.count}")
    workloads = [read_workload(path, arguments.count) for path in arguments.prompts or ()]
    with contextlib.closing(Service(load(config_from(arguments)))) as service:
        print("\n".join(service.summary()), file=sys.stderr, flush=True)
        report = run_benchmark(service, workloads or built_in_workloads(arguments.count), params)
    print(json.dumps(dataclasses.asdict(report)) if arguments.json else "\n".join(report.lines()))
