"""Decides whether an instruction set that is on trial is the best for this processor.

Newer instructions are not faster everywhere: some Xeons slow their clock for AVX-512, and Apple's
cores gain little from i8mm. So such a set must pass the self-check here, and then win a race. The
verdict is cached, because another set would round differently, and so change replies.
"""

import logging
import time
from collections.abc import Callable, Iterator

import numpy as np

from outrider.api.errors import ConfigError
from outrider.backends.cpu.formats import panel_format
from outrider.backends.cpu.kernels.catalogue import TRIAL_TYPE, activation_layout
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.backends.cpu.library import code_stamp, load_trial_library, main_code
from outrider.jit.instruction_sets import FASTEST_FIRST, InstructionSet, choose, runnable
from outrider.jit.thread_pool import KernelCall, Table, ThreadPool, Work
from outrider.system.arrays import lazy_floats
from outrider.system.disk_cache import cached
from outrider.system.machine import processor_name

logger = logging.getLogger(__name__)

# A round verifies 8 tokens with one matrix, often enough for the clock to settle.
_ROWS, _OUTPUTS, _INPUTS, _REPEATS = 8, 256, 2048, 100
_ROUNDS = 15
_LEAST_GAIN = 1.05


def best_instruction_set() -> InstructionSet:
    newest, established = runnable()[0], choose(None)
    if newest is established:
        return established

    def verdict() -> Iterator[bytes]:
        yield (newest if _wins(newest, established) else established).name.encode()

    stamp = code_stamp(newest, processor_name())
    return FASTEST_FIRST[bytes(cached(f"kernels/trial-{stamp}.bin", stamp, verdict)).decode()]


def _wins(newest: InstructionSet, established: InstructionSet) -> bool:
    try:
        main_code(newest, int8_kv=False)
    except ConfigError as error:
        logger.warning("Using %s, since %s", established.name, str(error).rpartition("; try")[0])
        return False
    # The quickest round is the one that a busy neighbour disturbed least.
    timers = _timer(newest), _timer(established)
    new, old = np.min([[timer() for timer in timers] for _ in range(_ROUNDS)], axis=0)
    return bool(old > _LEAST_GAIN * new)


def _timer(isa: InstructionSet) -> Callable[[], float]:
    """Return a function that times one round, on zeros, which take as long as any numbers."""
    panels, rows = panel_format(isa, TRIAL_TYPE, full_precision=False), RowSet(_ROWS)
    rows.make_one_run(_ROWS)
    count, row_floats = _OUTPUTS // isa.lanes, activation_layout(panels, False).row_floats(_INPUTS)
    matmul = KernelCall(
        "matmul",
        Work(rows.row_groups, count),
        {
            "weights": lazy_floats(count, panels.panel_bytes(_INPUTS) // 4),
            "panel_count": count,
            "bias": lazy_floats(1, _OUTPUTS),
            "activations": lazy_floats(_ROWS, row_floats),
            "rows": rows.table,
            "width": _INPUTS,
            "residual": None,
            "out": lazy_floats(_ROWS, _OUTPUTS),
        },
    )
    pool = ThreadPool(load_trial_library(isa), threads=1)
    table = Table(pool, [matmul] * _REPEATS)

    def seconds() -> float:
        started = time.perf_counter()
        pool.replay(table)
        return time.perf_counter() - started

    return seconds
