"""First figures for a model's costs, timed once on each machine and kept in the cache."""

import json
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xxhash

from outrider.cache.sequence import SequenceState
from outrider.core.controls import ExpertCosts
from outrider.core.disk_cache import cached
from outrider.core.progress import stage
from outrider.runner.runner import Runner
from outrider.speculation.estimates.costs import MOST_ROWS
from outrider.speculation.estimates.routing import ExpertSpread

Rehearsal = Callable[[SequenceState, Sequence[int]], None]

_FORMAT_VERSION = 1
_ROW_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_MOST_ROUNDS = 5
_ENOUGH_SECONDS = 2.0


def seed_costs(
    runner: Runner, rehearse: Rehearsal, most: int, name: str, setup: str
) -> dict[int, float]:
    """Seconds by rows, up to `most`, on an empty context in the runner's pages.

    `setup` names everything that they depend on.
    """
    counts = [n for n in _ROW_COUNTS if n <= most]

    def measure() -> Iterator[bytes]:
        with stage(f"Timing {name}"):
            yield json.dumps(_time_passes(runner, counts, rehearse)).encode()

    stamp = ascii((_FORMAT_VERSION, setup, counts))
    saved = cached(f"costs/{xxhash.xxh3_64_hexdigest(stamp.encode())}.bin", stamp, measure)
    timed = dict(zip(counts, json.loads(bytes(saved)), strict=True))
    return seed_table(timed.__getitem__, counts)


def seed_table(
    seconds: Callable[[int], float], counts: Sequence[int] = _ROW_COUNTS
) -> dict[int, float]:
    # Far beyond the timed counts arithmetic is the limit, and each row costs the same.
    return {rows: seconds(rows) for rows in counts} | {2 * counts[-1]: 2 * seconds(counts[-1])}


def given_seed(given: ExpertCosts, spread: ExpertSpread) -> dict[int, float]:
    rows = np.arange(1, MOST_ROWS + 1)
    experts = spread.chosen + spread.extra(rows)
    seconds = given.base + given.per_expert * experts + given.per_row * rows
    return dict(enumerate(seconds.tolist(), start=1))


def _time_passes(runner: Runner, counts: list[int], rehearse: Rehearsal) -> list[float]:
    state = runner.new_state()

    def seconds_for(rows: int) -> float:
        started = time.perf_counter()
        rehearse(state, runner.made_up_tokens(rows))
        return time.perf_counter() - started

    seconds_for(1)  # wakes the threads, and faults in the weights
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append([seconds_for(rows) for rows in counts])
    state.release()
    # Disturbances only ever add time, and more rows never take less.
    fastest = np.min(rounds, axis=0)
    return [float(seconds) for seconds in np.minimum.accumulate(fastest[::-1])[::-1]]
