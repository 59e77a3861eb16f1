"""The instruction sets that `make test` leaves out.

Each runs natively if it can. ARM runs under QEMU, which has no AVX-512 or AVX-VNNI, so a missing
x86 set is only compiled, and its shapes run in portable arithmetic.
"""

import platform
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest

from outrider.backends.cpu import backend
from outrider.backends.cpu.adapter_check import check_adapters
from outrider.backends.cpu.kernels.catalogue import all_kernels, encoder_kernels
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.backends.cpu.self_check import check, check_encoder, check_extra
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import I32
from outrider.jit.instruction_sets import FASTEST_FIRST, InstructionSet, runnable
from outrider.weights.blocks import SCHEMES
from tests.backends.cpu import matmuls
from tests.support.emulator import EmulatedLibrary, EmulatedPool
from tests.support.running import INSTRUCTION_SETS

pytestmark = pytest.mark.absent_set

LEFT_OUT = [isa for isa in FASTEST_FIRST.values() if isa.name not in INSTRUCTION_SETS]
COMPILE = """
import sys
from outrider.backends.cpu.kernels.catalogue import all_kernels, encoder_kernels
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.jit.compiler import compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST

isa = FASTEST_FIRST[sys.argv[1]]
compile_kernels(all_kernels(isa) | all_kernels(isa, int8_kv=True) | extra_kernels(isa), isa)
compile_kernels(encoder_kernels(isa), isa)
"""


class UnsignedDot(DotProduct):
    """What `vpdpbusd` does, in plain arithmetic."""

    def add(self, total, codes, activations):
        w, x = codes.view(I32), activations.view(I32)
        return total + sum((w >> at & 255) * (x << 24 - at >> 24) for at in range(0, 32, 8))


def in_portable_arithmetic(real):
    dots = {
        bits: (DotProduct if dot.zero_point < 128 else UnsignedDot)(**asdict(dot))
        for bits, dot in real.dots.items()
    }
    shapes = {"lanes": real.lanes, "tile": replace(real.tile, unrolled=False), "sweep": real.sweep}
    return InstructionSet(name=real.name, features=(), dots=dots, **shapes)


@pytest.mark.parametrize("isa", LEFT_OUT, ids=lambda isa: isa.name)
def test_the_self_check_passes_and_every_tile_is_exact(isa, tmp_path):
    """This is one test, since each worker that took a part of it would compile the set again."""
    is_emulated = "neon" in isa.features and isa not in runnable()
    if not is_emulated and isa not in runnable():
        if platform.machine() == "x86_64":
            subprocess.run([sys.executable, "-c", COMPILE, isa.name], check=True)
        isa = in_portable_arithmetic(isa)
    usual = all_kernels(isa) | extra_kernels(isa) | encoder_kernels(isa)
    kernels = usual | all_kernels(isa, int8_kv=True)
    if is_emulated:
        library = EmulatedLibrary(kernels, isa, tmp_path)
    else:
        library = Library(kernels, isa, compile_kernels(kernels, isa))

    with mock.patch.object(
        backend, "ThreadPool", EmulatedPool if is_emulated else backend.ThreadPool
    ):
        check(library)
        library.kernels = usual  # Without the 8-bit KV cache's kernels, it is the one of floats.
        check(library)
        check_extra(library)
        check_encoder(library)
        with library.following_adapters() if is_emulated else nullcontext():
            check_adapters(library)
        for kind in SCHEMES:
            multiply, x, weights = matmuls.on_whole_numbers(library, kind)
            tallest = multiply(2 * isa.tile.rows + 1)
            matmuls.assert_exact(tallest, x[: len(tallest)], weights)
            for rows in range(1, isa.tile.rows + 1):
                np.testing.assert_array_equal(multiply(rows), tallest[:rows])
            matmuls.assert_no_saturation(library, kind)
