"""`outrider bench`: checks its flags, runs every contender, and prints the report."""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from outrider.api.config import Config
from outrider.api.errors import ConfigError, check_count
from outrider.api.params import SamplingParams
from outrider.bench.cases import batches_by_workload
from outrider.bench.endpoint import Endpoint
from outrider.bench.local import FixedLengthContender, LocalContender
from outrider.bench.plot import svg_plot
from outrider.bench.profile import instruments_of
from outrider.bench.remote import RemoteContender, served_model
from outrider.bench.report import run_benchmark
from outrider.bench.runs import Lineup
from outrider.bench.text import report_text
from outrider.bench.verdict import verdict_on
from outrider.bench.workloads import built_in_workloads, read_workloads
from outrider.cli.options.parser import BENCH_PROMPTS, OtherServer
from outrider.cli.options.sampling import params_from, with_fallbacks
from outrider.loading.loader import load
from outrider.loading.plan import max_draft_tokens
from outrider.service.service import Service
from outrider.system.arrays import round_up


def run(arguments: argparse.Namespace) -> None:
    # No prompt is sent twice, so a prefix cache would only take memory.
    config = dataclasses.replace(arguments.settings.config(), prefix_cache=False)
    params = with_fallbacks(params_from(arguments), arguments, {})
    params = dataclasses.replace(params, seed=arguments.seed or 0)
    check_count("--max-tokens", params.max_tokens, 2)  # Decoding is timed from the first token.
    check_count("--concurrency", size := arguments.concurrency, 1)
    count, paths = arguments.count, arguments.prompts
    check_count("--count", count := round_up(BENCH_PROMPTS, size) if count is None else count, 1)
    if arguments.plot:
        _require_writable_svg(arguments.plot)
    workloads = read_workloads(paths, count) if paths else built_in_workloads(count)

    with contextlib.ExitStack() as stack:
        fixed_lengths = arguments.fixed
        if fixed_lengths:
            length_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "length")
            config = _steered_by(length_file, config, fixed_lengths)
        servers = _working_servers(arguments, params)
        service = stack.enter_context(contextlib.closing(Service(load(config))))
        print("\n".join(service.summary()), file=sys.stderr, flush=True)
        batches = batches_by_workload(service, workloads, size, arguments.raw)
        cases = [case for workload in batches.values() for batch in workload for case in batch]
        for server in servers:
            server.follow(service.model.defaults)
            for chat in {not isinstance(case.content, str) for case in cases}:
                server.try_out(chat)
        instruments = instruments_of(service)
        opted_out = dataclasses.replace(params, speculation="off")
        speculative = LocalContender("speculative", service, params, instruments)
        lineup = Lineup(
            instruments.target if instruments else None,
            LocalContender("plain", service, opted_out, instruments),
            speculative,
            [FixedLengthContender(speculative, n, length_file) for n in fixed_lengths],
            servers,
        )
        report = run_benchmark(speculative, lineup, batches)

    if arguments.json:
        verdicts = {result.workload: verdict_on(result) for result in report.decoding}
        print(json.dumps(dataclasses.asdict(report) | {"verdicts": verdicts}))
    else:
        print(f"\n{report_text(report, sys.stdout.encoding)}")
    if arguments.plot:
        arguments.plot.write_text(svg_plot(report), encoding="utf-8")


def _working_servers(
    arguments: argparse.Namespace, params: SamplingParams
) -> list[RemoteContender]:
    given: list[OtherServer] = arguments.against or []
    endpoints = [Endpoint(server.url, server.key_variable) for server in given]
    if len({endpoint.url for endpoint in endpoints}) < len(endpoints):
        raise ConfigError("--against names one server twice; its prefix cache would skew the times")
    contenders = []
    for server, endpoint in zip(given, endpoints, strict=True):
        model = server.model or served_model(endpoint, arguments.settings.get("model"))
        contenders.append(RemoteContender(endpoint, model, params))
        contenders[-1].try_out(chat=not arguments.raw)
        print(f"Against   {endpoint.url} (model {model!r})", file=sys.stderr)
    return contenders


def _steered_by(length_file: Path, config: Config, lengths: list[int]) -> Config:
    """Give the planner a length file, through which each fixed length is forced in its turn."""
    if config.speculation != "auto" or config.controls.length_file:
        raise ConfigError("--fixed needs --speculation auto, and no --length-file")
    for length in lengths:
        check_count(
            "--fixed, which --max-draft-tokens limits,", length, 1, max_draft_tokens(config)
        )
    length_file.write_text("auto\n")
    controls = dataclasses.replace(config.controls, length_file=length_file)
    return dataclasses.replace(config, controls=controls)


def _require_writable_svg(path: Path) -> None:
    """Check the path before the slow run, and leave it as it was."""
    if path.suffix.lower() != ".svg":
        raise ConfigError(f"--plot writes SVG, so {path} must end in .svg")
    try:
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
