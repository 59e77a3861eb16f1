"""First figures for a model's costs, timed once on each machine and kept in the cache."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import xxhash

from outrider.api.controls import ExpertCosts
from outrider.kv_cache.page_table import PageTable
from outrider.speculation.estimates.costs import ALL_ROWS, MAX_ROWS, ROUND_COUNTS
from outrider.speculation.estimates.routing import ExpertSpread
from outrider.system.disk_cache import cached
from outrider.system.progress import stage
from outrider.system.turns import Turns
from outrider.worker.model_worker import ModelWorker

Rehearsal = Callable[[PageTable, Sequence[int]], None]

_FORMAT_VERSION = 3
# Plans mostly choose among the few, which are quick to time, and so get more rounds.
_FEW_ROWS, _MANY_ROWS = (1, 2, 3, 4, 6), (8, 12, 16, 32)
_BOTH_SIDES = sorted({*ROUND_COUNTS, *(count + 1 for count in ROUND_COUNTS)} - {MAX_ROWS + 1})
# Rows are cheap if the most of `_MANY_ROWS` take less than both of these.
_CHEAP_PASSES, _CHEAP_SECONDS = 4, 0.1
_MAX_ROUNDS = 5
_ENOUGH_SECONDS = 2.0


def seed_costs(
    worker: ModelWorker,
    rehearse: Rehearsal,
    most: int,
    name: str,
    setup: str,
    context: int = 0,
    turns: Turns | None = None,
) -> dict[int, float]:
    """Return the seconds for passes of up to `most` rows, after `context` computed tokens.

    `setup` names everything that they depend on, and is their key in the disk cache.
    """

    def measure() -> Iterator[bytes]:
        page_table = worker.new_page_table()
        if context:
            page_table.reserve(context)
            worker.extend(page_table, worker.made_up_tokens(context))

        def seconds_for(rows: int) -> float:
            with turns or nullcontext():
                started = time.perf_counter()
                rehearse(page_table, worker.made_up_tokens(rows))
                return time.perf_counter() - started

        with stage(f"Timing {name}"):
            table = seed_table(seconds_for, most)
        page_table.release()
        yield json.dumps(list(table.items())).encode()

    stamp = ascii((_FORMAT_VERSION, setup, min(most, MAX_ROWS)))
    saved = cached(f"costs/{xxhash.xxh3_64_hexdigest(stamp.encode())}.bin", stamp, measure)
    return dict(json.loads(bytes(saved)))


def seed_table(seconds_for: Callable[[int], float], most: int = MAX_ROWS) -> dict[int, float]:
    """Build a table of seconds by rows with `seconds_for`, which times one pass.

    Where rows are cheap, plans run to hundreds of them and stop at the edges of the staircase.
    Steps would take long to find those, so both sides of each likely edge are timed too.
    """
    seconds_for(1)  # This wakes the threads, and faults in the weights.
    table = _timed(seconds_for, [rows for rows in _FEW_ROWS if rows <= most])
    if many := [rows for rows in _MANY_ROWS if rows <= most]:
        larger = _timed(seconds_for, [shared := max(table), *many])
        table |= {rows: larger[rows] * table[shared] / larger[shared] for rows in many}
    if table.get(_MANY_ROWS[-1], math.inf) < min(_CHEAP_PASSES * table[1], _CHEAP_SECONDS):
        table = _timed(seconds_for, [rows for rows in _BOTH_SIDES if rows <= most])
    # Far beyond the timed counts arithmetic is the limit, and each row costs the same.
    return table | {2 * max(table): 2 * table[max(table)]}


def given_seed(given: ExpertCosts, spread: ExpertSpread) -> dict[int, float]:
    experts = spread.chosen + spread.extra(ALL_ROWS)
    seconds = given.base + given.per_expert * experts + given.per_row * ALL_ROWS
    return dict(enumerate(seconds.tolist(), start=1))


def _timed(seconds_for: Callable[[int], float], counts: list[int]) -> dict[int, float]:
    """Time the counts in rounds, and compare them within a round, since the machine drifts."""
    rounds: list[list[float]] = []
    while len(rounds) < _MAX_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append([seconds_for(rows) for rows in counts])
    logs = np.log(rounds)
    slowdowns = np.median(logs - logs.mean(axis=0), axis=1, keepdims=True)
    # Disturbances only ever add time, and more rows never take less.
    seconds = np.exp(np.quantile(logs - slowdowns, 0.25, axis=0) + slowdowns.min())
    return dict(zip(counts, np.minimum.accumulate(seconds[::-1])[::-1].tolist(), strict=True))
