"""Elementary functions and half floats, on every instruction set that runs here."""

from functools import partial

import numpy as np

from outrider.jit import maths
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.flow import loop
from outrider.jit.kernel import Floats, Int, Kernel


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
