"""Single kernels, and the guards in front of them."""

import contextlib
import time
from functools import partial

import numpy as np
import pytest

from outrider.backends import reference
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.core.batch import Segment
from outrider.core.noise import noise_key
from outrider.jit import maths
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.flow import loop
from outrider.jit.instruction_sets import choose
from outrider.jit.kernel import Floats, Int, Ints, Kernel
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work, pool_kernels
from tests.support.running import INSTRUCTION_SETS, loaded, wait_until


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return choose(request.param)


def elementwise(isa, function, values):
    def generate(isa, task, *, x: Floats, count: Int):
        for first in loop(count, step=isa.lanes):
            (x + first).store(function(isa, (x + first).load(isa.lanes)))

    kernels, x = {"each": Kernel(partial(generate, isa))}, np.array(values, np.float32)
    assert len(x) % isa.lanes == 0
    Library(kernels, isa, compile_kernels(kernels, isa)).call("each", x=x, count=len(x))
    return x


def test_exp_and_log_are_accurate(isa):
    x = np.linspace(-79, 79, 4096, dtype=np.float32)
    np.testing.assert_allclose(elementwise(isa, maths.exp, x), np.exp(x.astype(float)), rtol=3e-7)
    assert not elementwise(isa, maths.exp, [-np.inf, -1e30, -1000, -81] * 4).any()
    x = np.geomspace(1e-12, 100, 4096, dtype=np.float32)
    np.testing.assert_allclose(elementwise(isa, maths.log, x), np.log(x.astype(float)), rtol=5e-7)


def test_half_floats_round_as_numpy_does(isa):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32(1e-9))
    x = np.concatenate([halves, -halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
    rounded = elementwise(isa, lambda isa, x: isa.from_half(isa.to_half(x)), x)
    np.testing.assert_array_equal(rounded, x.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize("size", [1, 3, 16, 301, 5000])
def test_the_draw_matches_the_reference(isa, size):
    backend, random = CpuBackend(load_library(isa), 1), np.random.default_rng(size)
    for position in range(200):
        logits = random.normal(0, 2, size).astype(np.float32)
        floor = float(random.choice(logits)) if position % 2 else -np.inf
        arguments = logits, 0.8, floor, noise_key(7, 0, position)
        assert backend.draw(*arguments) == reference.draw(*arguments)


@pytest.mark.parametrize(
    "segment",
    [
        Segment([320], 0, [0], 1),
        Segment([-1], 0, [0], 1),
        Segment([], 0, [0], 0),
        Segment([1], 512, range(33), 1),
        Segment([1], 16, [0], 1),
        Segment([1], 0, [10**9], 1),
        Segment([1], 0, [0], 2),
        Segment([1] * 257, 0, range(32), 1),
    ],
)
def test_a_bad_batch_never_reaches_a_kernel(target, segment):
    with loaded(target) as model, pytest.raises(ValueError, match=r"segment|batch"):
        model.program.run([segment])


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
