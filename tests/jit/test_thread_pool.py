import contextlib
import os
import sys
import threading
import time
from functools import cache

import numpy as np
import pytest

from outrider.jit import thread_pool
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.kernel import Int, Ints, Kernel
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work, pool_kernels
from outrider.system.topology import NumaNode
from tests.support.running import wait_until


def mark(task, *, takers: Ints):
    for item in task.items():
        takers[item] += task.thread + 2  # 2 or 3 if it runs once, and at least 4 if twice


def add_mirror(task, *, out: Ints, x: Ints, size: Int):
    """Read what the far end of the call before wrote, which another thread most likely did."""
    for item in task.items():
        out[item] += x[size - 1 - item] + 1


@cache
def library_of(isa):
    kernels = pool_kernels(isa) | {"mark": Kernel(mark), "add_mirror": Kernel(add_mirror)}
    return Library(kernels, isa, compile_kernels(kernels, isa))


def pool_of(isa, *arguments):
    return contextlib.closing(ThreadPool(library_of(isa), *arguments))


def test_workers_take_part_and_every_item_runs_once(isa):
    def both_took_part():
        takers[:] = 0
        pool.replay(table)
        assert 2 <= takers.min() <= takers.max() <= 3
        return takers.min() < takers.max()

    takers = np.zeros(10**6, np.int64)
    with pool_of(isa, 2) as pool:
        table = Table(pool, [KernelCall("mark", Work(ONCE, len(takers)), {"takers": takers})])
        wait_until(both_took_part)
        time.sleep(0.3)  # long enough for the worker to park
        wait_until(both_took_part)


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_calls_of_any_size_and_grain_run_whole_and_in_order(isa, threads):
    random = np.random.default_rng(threads)
    sizes = (2 ** random.uniform(0, 14, 400)).astype(int).tolist()
    actual, expected = np.zeros((2, 2, 1 << 14), np.int64)
    calls = [
        KernelCall(
            "add_mirror",
            Work(ONCE, size, grain=int(random.integers(1, 40))),
            {"out": actual[number % 2], "x": actual[1 - number % 2], "size": size},
        )
        for number, size in enumerate(sizes)
    ]
    with pool_of(isa, threads) as pool:
        table = Table(pool, calls)
        for _ in range(20):
            pool.replay(table)
            for number, size in enumerate(sizes):
                expected[number % 2, :size] += expected[1 - number % 2, :size][::-1] + 1
    np.testing.assert_array_equal(actual, expected)


def test_workers_that_never_wake_hold_nobody_up(isa, monkeypatch):
    monkeypatch.setattr(ThreadPool, "_work", lambda *_: None)
    takers = np.zeros(1000, np.int64)
    with pool_of(isa, 64) as pool:
        pool.replay(Table(pool, [KernelCall("mark", Work(ONCE, 1000), {"takers": takers})]))
    assert (takers == 2).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has NUMA nodes")
def test_threads_and_their_shares_of_the_weights_go_to_the_same_node(isa, monkeypatch):
    small, large = NumaNode(0, frozenset(range(4))), NumaNode(3, frozenset(range(4, 16)))
    pinned, moved = {}, []
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, cpus: pinned.update({threading.get_ident(): cpus})
    )
    monkeypatch.setattr(thread_pool, "move_to_node", lambda data, to: moved.append((to, *data)))
    with pool_of(isa, 8, [small, large]) as pool:
        pool.place(np.arange(16, dtype=np.uint8))
        wait_until(lambda: len(pinned) == 7)
    assert sorted(pinned.values(), key=len) == [small.cpus] + [large.cpus] * 6
    assert moved == [(0, *range(4)), (3, *range(4, 16))]
