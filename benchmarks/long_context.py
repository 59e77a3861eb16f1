"""Sets what a long context adds to a step against a bare read of the extra keys and values.

    python benchmarks/long_context.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The bare read is taken to run at the rate at which the same threads read the weights.
"""

import argparse
import contextlib
import sys

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import OutriderError
from outrider.backends.cpu.gauges import Gauges
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.bench.steps import Stepper
from outrider.loading.loader import LoadedModel, load

ROW_COUNTS = (1, 4)


def measure(model: LoadedModel, short: int, long: int, rounds: int) -> list[str]:
    gauges = Gauges(model.runner)
    extra_bytes = (long - short) * model.runner.memory.kept.page_bytes / PAGE_TOKENS
    steppers = [Stepper(model.worker, context, max(ROW_COUNTS)) for context in (short, long)]
    samples: dict[int, list[list[float]]] = {rows: [] for rows in ROW_COUNTS}
    for _ in range(rounds):
        for rows in ROW_COUNTS:
            read = gauges.read_seconds() * extra_bytes / gauges.weight_bytes
            samples[rows].append([*(stepper.seconds(rows) for stepper in steppers), read])

    lines = [["Rows", f"ms after {short}", f"ms after {long}", "Bare read, ms", "Growth over it"]]
    for rows, triples in samples.items():
        columns = [Figure.of(1000 * s for s in column) for column in zip(*triples, strict=True)]
        growth = Figure.of((after - before) / read for before, after, read in triples)
        lines.append([str(rows), *(f"{column:.1f}" for column in columns), f"{growth:.2f}"])
    return table(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--short", type=int, default=400, help="tokens of context (default: %(default)s)")
    add("--long", type=int, default=4000, help="default: %(default)s")
    add("--rounds", type=int, default=21, help="default: %(default)s")
    arguments = parser.parse_args()
    if not (0 <= arguments.short < arguments.long and arguments.rounds > 0):
        parser.error("--long must be above --short, and --rounds at least 1")
    try:
        config = Config(
            model=arguments.model,
            speculation="off",
            backend="cpu",
            threads=arguments.threads,
            max_model_len=arguments.long + max(ROW_COUNTS),
        )
        with contextlib.closing(load(config)) as model:
            print("\n".join(measure(model, arguments.short, arguments.long, arguments.rounds)))
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
