"""Times the target's forward pass by its number of tokens (rows), and the draft's for one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.api.errors import ConfigError
from outrider.bench.figures import Figure
from outrider.loading.loader import LoadedModel
from outrider.speculation.estimates.seeding import Rehearsal
from outrider.worker.model_worker import ModelWorker

FEW_ROWS = (1, 2, 4, 8, 16)
# On a GPU those all cost about the same.
MANY_ROWS = (*FEW_ROWS, 32, 64, 128)
_CONTEXT = 128
_ROUNDS = 21


@dataclass(frozen=True)
class StepCost:
    rows: int
    milliseconds: Figure
    one_row_steps: Figure


class Stepper:
    """Times passes that follow a context of made-up tokens. The engine must be idle."""

    def __init__(self, worker: ModelWorker, context: int, most_rows: int) -> None:
        self._worker, self._page_table = worker, worker.new_page_table()
        if not self._page_table.reserve(context + most_rows):
            raise ConfigError(f"not enough memory to time steps after {context} tokens")
        while missing := context - self._page_table.length:
            tokens = worker.made_up_tokens(min(missing, worker.capacity.rows))
            worker.extend(self._page_table, tokens)

    def seconds(self, rows: int, rehearse: Rehearsal | None = None) -> float:
        """Time a pass that verifies this many tokens, or else the pass that `rehearse` runs."""
        started = time.perf_counter()
        (rehearse or self._worker.rehearse)(self._page_table, self._worker.made_up_tokens(rows))
        return time.perf_counter() - started

    def close(self) -> None:
        self._page_table.release()


def measure_steps(
    model: LoadedModel, counts: Sequence[int]
) -> tuple[list[StepCost], StepCost | None]:
    """Return the target's costs, and that of one forward pass of the draft model or head."""
    context = _context_for(model.worker)
    most = min(context, model.worker.capacity.rows)
    seconds: dict[int, list[float]] = {rows: [] for rows in counts if rows <= most}
    target, draft_seconds = Stepper(model.worker, context, max(seconds)), []
    small, draft = model.draft, target  # A head runs in the target's KV cache.
    if small and small.worker is not model.worker:
        draft = Stepper(small.worker, _context_for(small.worker), 1)
    for _ in range(_ROUNDS):
        if small:  # This follows the target's pass, which evicts the draft from the CPU's caches.
            draft_seconds.append(draft.seconds(1, small.rehearse))
        for rows, samples in seconds.items():
            samples.append(target.seconds(rows))
    for stepper in {target, draft}:
        stepper.close()

    def cost(rows: int, samples: list[float]) -> StepCost:
        in_steps = Figure.of_ratios(samples, seconds[1])
        return StepCost(rows, Figure.of(1000 * sample for sample in samples), in_steps)

    costs = [cost(rows, samples) for rows, samples in seconds.items()]
    return costs, cost(1, draft_seconds) if small else None


def _context_for(worker: ModelWorker) -> int:
    return min(_CONTEXT, worker.capacity.positions // 2)
