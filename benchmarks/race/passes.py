"""Times Outrider's own forward passes, in this process.

python -m race.passes profile TYPE --models FOLDER --prompts FILE ...   where a step's time goes
python -m race.passes sets TYPE --models FOLDER      each instruction set that runs here
python -m race.passes scaling TYPE --models FOLDER   a projection to more threads
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from race import results

from outrider.api.config import Config
from outrider.bench.steps import FEW_ROWS, Stepper
from outrider.jit.instruction_sets import PORTABLE, runnable
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work
from outrider.loading.loader import LoadedModel, load
from outrider.system.arrays import ceil_div

_ROUNDS, _PREFILL_ROWS = 11, 256
_PROJECTED_THREADS = (2, 8, 16, 32, 64)
# Long enough for every split of attention to have work.
_SHORT_CONTEXT, _LONG_CONTEXT = 128, 512
_OF_A_PROFILE = "profiles", "share_of_read_rate", "read_gigabytes_per_second"


def profile(target: Path, draft: Path, prompts: list[Path]) -> dict[str, Any]:
    command = [sys.executable, "-m", "outrider", "bench", target, "--draft", draft, "--json"]
    command += ["--threads", str(results.THREADS), "--backend", "cpu", "--count", "20"]
    command += [word for file in prompts for word in ("--prompts", file)]
    workloads = json.loads(subprocess.check_output(command))["decoding"]
    return {each["workload"]: {key: each[key] for key in _OF_A_PROFILE} for each in workloads}


def sets(target: Path) -> dict[str, dict[int, list[float]]]:
    """Return the milliseconds of each round, by set and by the tokens in a pass."""
    with ExitStack() as stack:
        steppers = {}
        for name in (isa.name for isa in runnable() if isa is not PORTABLE):
            model = stack.enter_context(_loaded(target, results.THREADS, instruction_set=name))
            steppers[name] = Stepper(model.worker, _SHORT_CONTEXT, max(FEW_ROWS))
        times = {name: {rows: list[float]() for rows in FEW_ROWS} for name in steppers}
        for _ in range(_ROUNDS):
            for name, stepper in steppers.items():
                time.sleep(0.02)  # The threads of the last model spin for a while.
                for rows in FEW_ROWS:
                    times[name][rows].append(1000 * stepper.seconds(rows))
    return times


def scaling(target: Path, draft: Path) -> dict[str, dict[str, float]]:
    """Project each pass's milliseconds from its calls' items and times on one thread.

    A shared call takes as long as its longest share, and then the time of an empty shared call.
    """
    figures = {}
    for name, path, rows in (
        ("The 135M, 1 token", draft, 1),
        ("The 1.7B, 1 token", target, 1),
        ("The 1.7B, 8 tokens", target, 8),
        (f"The 1.7B, {_PREFILL_ROWS} tokens", target, _PREFILL_ROWS),
    ):
        with _loaded(path, 1) as alone, _loaded(path, 2) as pair:
            seconds, shared = np.median(_call_seconds([alone, pair], rows), axis=0)
            works = [call.work for call in alone.runner.table.calls]
            units = np.array([ceil_div(w.counter[0] * w.per_count, max(w.grain, 1)) for w in works])
            overhead = _seconds_to_share(pair.runner.pool) * (units > 1)
        figures[name] = {"1, measured": 1000 * seconds.sum(), "2, measured": 1000 * shared.sum()}
        for threads in _PROJECTED_THREADS:
            longest = seconds * np.ceil(units / threads) / units.clip(min=1)
            figures[name][str(threads)] = 1000 * (longest + overhead).sum()
    return figures


def _call_seconds(models: list[LoadedModel], rows: int) -> Any:
    """Return each kernel call's time, by round and by model."""
    steppers = [Stepper(model.worker, _LONG_CONTEXT, rows) for model in models]
    rounds = [[] for _ in range(3 if rows == _PREFILL_ROWS else _ROUNDS)]
    for own in rounds:
        for model, stepper in zip(models, steppers, strict=True):
            before = model.runner.table.ticks()
            stepper.seconds(rows)
            own.append(model.runner.table.ticks() - before)
    return np.array(rounds) * models[0].runner.pool.seconds_per_tick()


def _seconds_to_share(pool: ThreadPool) -> float:
    """Time a call that gives each thread a few kilobytes of cached memory to read."""
    data = np.ones(1 << 14, np.uint8)
    arguments = {"data": data[64:], "item_bytes": 4096, "ahead": 0, "sink": data}
    table = Table(pool, [KernelCall("read_through", Work(ONCE, pool.threads), arguments)] * 10_000)
    pool.replay(table)
    return statistics.fmean(table.ticks()) * pool.seconds_per_tick()


def _loaded(path: Path, threads: int, **settings: str) -> closing[LoadedModel]:
    config = Config(model=str(path), threads=threads, speculation="off", backend="cpu", **settings)
    return closing(load(config))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=["profile", "sets", "scaling"])
    parser.add_argument("type")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, nargs="+", default=[])
    given = parser.parse_args()
    target, draft = (given.models / f"{size}-{given.type}.gguf" for size in ("1.7B", "135M"))
    measure = {
        "profile": lambda: profile(target, draft, given.prompts),
        "sets": lambda: sets(target),
        "scaling": lambda: scaling(target, draft),
    }
    results.save(given.part, given.type, measure[given.part]())


if __name__ == "__main__":
    main()
