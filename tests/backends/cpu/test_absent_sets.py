"""What can be checked of the instruction sets that do not run here."""

import platform
import subprocess
import sys
from dataclasses import asdict

import pytest

from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.backends.cpu.self_check import check
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import I32
from outrider.jit.instruction_sets import FASTEST_FIRST, InstructionSet
from tests.support.running import INSTRUCTION_SETS

ABSENT = [name for name in FASTEST_FIRST if name not in INSTRUCTION_SETS]
COMPILE = """
import sys
from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.jit.compiler import compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST

isa = FASTEST_FIRST[sys.argv[1]]
compile_kernels(all_kernels(isa) | all_kernels(isa, int8_kv=True), isa)
"""


class UnsignedDot(DotProduct):
    """What `vpdpbusd` does, in plain arithmetic."""

    def add(self, total, codes, activations):
        w, x = codes.view(I32), activations.view(I32)
        return total + sum((w >> at & 255) * (x << 24 - at >> 24) for at in range(0, 32, 8))


@pytest.mark.absent_set
@pytest.mark.parametrize("name", ABSENT)
def test_an_absent_sets_shapes_are_right_in_portable_arithmetic(name):
    real = FASTEST_FIRST[name]
    dots = {
        bits: (DotProduct if dot.zero_point < 128 else UnsignedDot)(**asdict(dot))
        for bits, dot in real.dots.items()
    }
    shapes = {"lanes": real.lanes, "tile": real.tile, "sweep": real.sweep}
    isa = InstructionSet(name=name, features=(), dots=dots, **shapes)
    both = [all_kernels(isa), all_kernels(isa, int8_kv=True)]
    code = compile_kernels(both[0] | both[1], isa)
    for kernels in both:
        check(Library(kernels, isa, code))


@pytest.mark.absent_set
@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles for the host's family")
@pytest.mark.parametrize("name", [name for name in ABSENT if name.startswith("avx")])
def test_an_absent_set_compiles(name):
    subprocess.run([sys.executable, "-c", COMPILE, name], check=True)
