"""What random heads of the published shapes cost, and what their published acceptance would gain.

    .venv/bin/python benchmarks/heads/cost.py --out heads

The gains are projections: these heads are never right. They stay in --out, where
`never_slower.py --cell useless-head --head` can take them.
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import references
import torch
import transformers

from outrider.api.config import Config
from outrider.api.params import SamplingParams
from outrider.backends.cpu.gauges import Gauges
from outrider.bench.layout import table
from outrider.bench.steps import Stepper
from outrider.loading.loader import load
from outrider.loading.plan import plan_load
from outrider.models.inventory import Inventory
from outrider.service.service import Service

CONTEXT, STEPS = 256, 10
EAGLE_VOCABULARY = 32000


class Shape(NamedTuple):
    """`rows` go through a pass. `tokens_per_step` is as published, with the target's own."""

    write: Callable[[Any, Path], None]
    rows: int
    drafts: int
    tokens_per_step: float


def write_dflash2(target: Any, folder: Path) -> None:
    references.save_dflash(references.new_dflash(target, 5, 5, block_size=8, rank=256), folder)


def write_dflash(target: Any, folder: Path) -> None:
    references.save_dflash(references.new_dflash(target, 5, 5, block_size=16, rank=None), folder)


def write_eagle3(target: Any, folder: Path) -> None:
    vocabulary = torch.arange(min(EAGLE_VOCABULARY, target.vocab_size))
    references.save_eagle3(references.new_eagle3(target, vocabulary, drafts=7), folder)


SHAPES = {
    # Its model card: Qwen3.8-27B on GSM8K.
    "dflash2": Shape(write_dflash2, rows=8, drafts=7, tokens_per_step=5.46),
    # arXiv 2602.06036, table 1: Qwen3-8B, greedy, the mean of 7 tasks. EAGLE-3's is from a tree.
    "dflash": Shape(write_dflash, rows=16, drafts=15, tokens_per_step=6.49),
    "eagle3": Shape(write_eagle3, rows=1, drafts=7, tokens_per_step=2.96),
}


def measure(plain: Service, service: Service, shape: Shape, rounds: int) -> list[str]:
    """Every figure is a median of ratios, each of which is from one round."""
    model, gauges, ratios = service.model, Gauges(service.model.runner), defaultdict(list)
    head = plan_load(model.config).draft
    assert head
    assert model.draft
    groups = Inventory(head.plan.architecture).groups
    weights_read = sum(matrix.inputs * matrix.outputs for group in groups for matrix in group)
    verifying = Stepper(model.worker, CONTEXT, shape.rows)
    drafting = Stepper(model.worker, CONTEXT, shape.rows)

    def seconds_by_part(rows: int) -> dict[str, float]:
        before = gauges.ticks()
        verifying.seconds(rows)
        return gauges.seconds_by_part(gauges.ticks() - before)

    for seed in range(rounds):
        _, plain_step = served_step(plain, 0, seed)
        all_drafts, step = served_step(service, shape.drafts, seed)
        feeding, one_pass = (
            seconds_by_part(1)["drafting"],
            drafting.seconds(1, model.draft.rehearse),
        )
        matmul_speed = gauges.multiply_adds_per_row / seconds_by_part(shape.rows)["matmuls"]
        ratios["speed"].append(weights_read / one_pass / matmul_speed)
        times = {"feeding": feeding, "pass": one_pass, "drafting": all_drafts, "step": step}
        for name, seconds in times.items():
            ratios[name].append(seconds / plain_step)
    median = {name: statistics.median(values) for name, values in ratios.items()}
    return [
        *(f"{median[name]:.0%}" for name in ("feeding", "pass", "speed", "drafting")),
        f"{median['step']:.2f}",
        f"{shape.tokens_per_step}",
        f"{shape.tokens_per_step / median['step']:.1f}",
    ]


def served_step(service: Service, drafts: int, seed: int) -> tuple[float, float]:
    """The seconds of its drafting and of all of it, in the median step that has so many drafts."""
    steps = []
    service.loop.engine.observer = lambda step: steps.append((step, time.perf_counter()))
    prompt = torch.randint(256, (CONTEXT,), generator=torch.manual_seed(seed)).tolist()
    service.complete(
        [prompt], SamplingParams(max_tokens=STEPS + drafts, temperature=0, ignore_eos=True)
    )
    whole = [(step, end) for step, end in steps[1:] if step.scheduled[0].verified == drafts]
    return (
        statistics.median(step.draft_seconds for step, _ in whole),
        statistics.median(end - step.started for step, end in whole),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder that the heads are kept in")
    add("--head", action="append", choices=SHAPES, help="may be repeated (default: all)")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--rounds", type=int, default=7, help="default: %(default)s")
    arguments = parser.parse_args()
    common = {"model": arguments.model, "threads": arguments.threads, "max_model_len": 2 * CONTEXT}
    common["backend"] = "cpu"
    heading = ["Head", "Feeding it", "One pass", "Of matmul speed", "Drafting", "Step"]
    lines = [[*heading, "Published tokens/step", "Projected gain"]]
    with contextlib.closing(Service(load(Config(**common, speculation="off")))) as plain:
        for name in arguments.head or SHAPES:
            shape, folder = SHAPES[name], arguments.out / name
            if not folder.exists():
                shape.write(transformers.AutoConfig.from_pretrained(arguments.model), folder)
            fixed = {"speculation": "fixed", "max_draft_tokens": shape.drafts, "lookup": False}
            config = Config(**common, **fixed, draft=str(folder))
            with contextlib.closing(Service(load(config))) as service:
                lines.append([name, *measure(plain, service, shape, arguments.rounds)])
    print("Times are in plain steps. The last column is a projection, and not a measurement.")
    print("\n".join(table(lines)))


if __name__ == "__main__":
    main()
