"""What a pass of the whole model costs, by its number of rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from outrider.bench.figures import Figure
from outrider.runner.runner import Extension
from outrider.service.loader import LoadedModel

_ROW_COUNTS = (1, 2, 4, 8, 16)
_CONTEXT = 128
_ROUNDS = 21


@dataclass(frozen=True)
class StepCost:
    rows: int
    milliseconds: Figure
    one_row_steps: Figure


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_steps(model: LoadedModel) -> list[StepCost]:
    """Every row gets its logits, as in a verify step. The engine must be idle."""
    runner, state = model.runner, model.runner.new_state()
    context = min(_CONTEXT, runner.capacity.positions // 2)
    seconds: dict[int, list[float]] = {rows: [] for rows in _ROW_COUNTS if rows <= context}

    def step(rows: int, outputs: int) -> float:
        extension = Extension(state, [i % runner.vocab_size for i in range(rows)], outputs)
        return seconds_of(lambda: runner.forward([extension]))

    state.reserve(context + max(seconds))
    step(context, outputs=0)
    for _ in range(_ROUNDS):
        for rows, samples in seconds.items():
            samples.append(step(rows, outputs=rows))
            state.rewind(context)
    state.release()
    return [
        StepCost(rows, Figure.of(1000 * s for s in samples), Figure.of_ratios(samples, seconds[1]))
        for rows, samples in seconds.items()
    ]
