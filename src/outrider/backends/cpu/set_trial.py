"""Decides whether an instruction set that is on trial is the best for this processor.

Newer instructions are not faster everywhere: some Xeons slow their clock for AVX-512, and Apple's
cores gain little from i8mm. So such a set must pass the self-check here, and then win a race. The
verdict is cached, because another set would round differently, and so change replies.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

import numpy as np

from outrider.api.errors import ConfigError
from outrider.backends.cpu.format_table import panel_format
from outrider.backends.cpu.kernels.catalogue import TRIAL_TYPE, activation_layout
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.backends.cpu.library import code_stamp, load_trial_library, main_code
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import FASTEST_FIRST, InstructionSet, choose, runnable
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import KernelCall, Table, ThreadPool, Work
from outrider.system.arrays import lazy_floats
from outrider.system.disk_cache import cached, is_cached, keeping_everything
from outrider.system.machine import usable_cores

logger = logging.getLogger(__name__)

# A round verifies 8 tokens with one matrix, often enough for the clock to settle.
_ROWS, _OUTPUTS_PER_THREAD, _INPUTS, _REPEATS = 8, 256, 2048, 300
_ROUNDS = 8
_LEAST_GAIN = 1.05
_may_hold_trial = ContextVar("may_hold_trial", default=True)


def best_instruction_set() -> InstructionSet:
    """Without a verdict that can be kept, stay with the established set, as every start will."""
    newest, established = runnable()[0], choose(None)
    if newest is established:
        return established

    def verdict() -> Iterator[bytes]:
        yield (newest if _wins(newest, established) else established).name.encode()

    stamp = code_stamp(newest)
    name = f"kernels/trial-{stamp}.bin"
    if not (_may_hold_trial.get() or is_cached(name)):
        return established
    try:
        with keeping_everything():
            return FASTEST_FIRST[bytes(cached(name, stamp, verdict)).decode()]
    except ConfigError as error:
        reason = str(error).partition("; try")[0]
        logger.warning(
            "Using %s, as %s could not be tried: %s", established.name, newest.name, reason
        )
        return established


@contextmanager
def without_a_trial() -> Iterator[None]:
    """Heed a verdict that is cached, but reach no new one."""
    token = _may_hold_trial.set(False)
    try:
        yield
    finally:
        _may_hold_trial.reset(token)


def _wins(newest: InstructionSet, established: InstructionSet) -> bool:
    main_code(newest, int8_kv=False)  # which ends in the self-check
    libraries = load_trial_library(newest), load_trial_library(established)
    # The quickest round is the one that a busy neighbour disturbed least.
    new, old = np.min([[_seconds(each) for each in libraries] for _ in range(_ROUNDS)], axis=0)
    return bool(old > _LEAST_GAIN * new)


def _seconds(library: Library) -> float:
    """Time one round, on all cores, since that is when a processor slows its clock most."""
    panels, rows = panel_format(library.isa, TRIAL_TYPE, full_precision=False), RowSet(_ROWS)
    rows.make_one_run(_ROWS)
    outputs = _OUTPUTS_PER_THREAD * (threads := usable_cores())
    count, layout = outputs // library.isa.lanes, activation_layout(panels, full_precision=False)
    (weights := lazy_floats(count, panels.panel_bytes(_INPUTS) // 4)).fill(0)  # to be resident
    arguments: dict[str, Argument] = {
        "weights": weights,
        "panel_count": count,
        "bias": lazy_floats(1, outputs),
        "activations": lazy_floats(_ROWS, layout.row_floats(_INPUTS)),
        "rows": rows.table,
        "width": _INPUTS,
        "residual": None,
        "out": lazy_floats(_ROWS, outputs),
    }
    with closing(ThreadPool(library, threads)) as pool:
        table = Table(
            pool, [KernelCall("matmul", Work(rows.row_groups, count), arguments)] * _REPEATS
        )
        started = time.perf_counter()
        pool.replay(table)
        return time.perf_counter() - started
