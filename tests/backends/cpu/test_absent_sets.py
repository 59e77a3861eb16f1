"""The instruction sets that `make test` leaves out.

Each runs natively if it can. ARM runs under QEMU, which has no AVX-512 or AVX-VNNI, so a missing
x86 set is only compiled, and its shapes run in portable arithmetic.
"""

import platform
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest

from outrider.backends.cpu import backend
from outrider.backends.cpu.adapter_check import check_adapters
from outrider.backends.cpu.format_table import panel_format
from outrider.backends.cpu.kernels.catalogue import (
    COMMON_TYPES,
    activation_layout,
    all_kernels,
    encoder_kernels,
    layout_kernels,
    type_kernels,
)
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.backends.cpu.self_check import check, check_encoder, check_extra
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import I32
from outrider.jit.instruction_sets import FASTEST_FIRST, PORTABLE, InstructionSet, runnable
from outrider.jit.thread_pool import pool_kernels
from outrider.weights.blocks import SCHEMES
from outrider.weights.types import WeightType
from tests.backends.cpu import matmuls
from tests.support.emulator import EmulatedLibrary, EmulatedPool
from tests.support.running import INSTRUCTION_SETS

pytestmark = pytest.mark.absent_set

LEFT_OUT = [isa for isa in FASTEST_FIRST.values() if isa.name not in INSTRUCTION_SETS]
# Between them, these have minimums, zero points, a codebook and global scales.
RARE = [WeightType.Q2_K, WeightType.IQ2_XS, WeightType.NVFP4]
COMPILE = """
import sys
from outrider.backends.cpu.kernels.catalogue import all_kernels, encoder_kernels, type_kernels
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.jit.compiler import compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST
from outrider.weights.types import WeightType

isa = FASTEST_FIRST[sys.argv[1]]
compile_kernels(all_kernels(isa) | all_kernels(isa, int8_kv=True) | extra_kernels(isa), isa)
compile_kernels(encoder_kernels(isa) | type_kernels(WeightType.IQ2_XS, isa), isa)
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
    with running(kernels, isa, tmp_path if is_emulated else None) as library:
        check(library)
        library.kernels = usual  # Without the 8-bit KV cache's kernels, it is the one of floats.
        check(library)
        check_extra(library)
        check_encoder(library)
        with library.following_adapters() if is_emulated else nullcontext():
            check_adapters(library)
        for kind in set(COMMON_TYPES) & set(SCHEMES):
            assert_tiles_are_exact(library, kind)


@pytest.mark.parametrize("kind", RARE, ids=lambda kind: kind.name)
@pytest.mark.parametrize("isa", [*LEFT_OUT, PORTABLE], ids=lambda isa: isa.name)
def test_a_rare_types_tiles_are_exact(isa, kind, tmp_path):
    is_emulated = "neon" in isa.features and isa not in runnable()
    if not is_emulated and isa not in runnable():
        # Tall tiles of wide vectors would take half a minute to compile in that arithmetic.
        isa = in_portable_arithmetic(replace(isa, tile=replace(isa.tile, rows=2)))
    panels = panel_format(isa, kind, full_precision=False)
    layout = activation_layout(panels, full_precision=False)
    listed = all_kernels(isa) | type_kernels(kind, isa) | layout_kernels(layout, isa)
    names = "embed_F32", f"gather_{layout.name}", f"matmul_{panels.name}_{layout.name}"
    kernels = pool_kernels(isa) | {name: listed[name] for name in names}
    with running(kernels, isa, tmp_path if is_emulated else None) as library:
        assert_tiles_are_exact(library, kind)


@contextmanager
def running(kernels, isa, emulator_folder):
    if emulator_folder:
        with mock.patch.object(backend, "ThreadPool", EmulatedPool):
            yield EmulatedLibrary(kernels, isa, emulator_folder)
    else:
        yield Library(kernels, isa, compile_kernels(kernels, isa))


def assert_tiles_are_exact(library, kind):
    multiply, x, weights = matmuls.on_whole_numbers(library, kind)
    tallest = multiply(2 * library.isa.tile.rows + 1)
    matmuls.assert_exact(tallest, x[: len(tallest)], weights)
    for rows in range(1, library.isa.tile.rows + 1):
        np.testing.assert_array_equal(multiply(rows), tallest[:rows])
    matmuls.assert_no_saturation(library, kind)
