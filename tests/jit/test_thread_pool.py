import contextlib
import time

import numpy as np

from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.kernel import Ints, Kernel
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work, pool_kernels
from tests.support.running import wait_until


def test_workers_take_part_and_every_item_runs_once(isa):
    def mark(task, *, takers: Ints):
        for item in task.items():
            takers[item] += task.thread + 2  # so that any two runs add up to more than one

    kernels = pool_kernels(isa) | {"mark": Kernel(mark)}
    library, takers = (
        Library(kernels, isa, compile_kernels(kernels, isa)),
        np.zeros(10**6, np.int64),
    )

    def both_took_part():
        takers[:] = 0
        pool.replay(table)
        assert 2 <= takers.min() <= takers.max() <= 3
        return takers.min() < takers.max()

    with contextlib.closing(ThreadPool(library, threads=2)) as pool:
        table = Table(pool, [KernelCall("mark", Work(ONCE, len(takers)), {"takers": takers})])
        wait_until(both_took_part)
        time.sleep(0.3)  # long enough for the worker to park
        wait_until(both_took_part)
