"""Which instruction set is chosen, and what can be checked of those that do not run here."""

import os
import platform
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from outrider import ConfigError
from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.backends.cpu.self_check import check
from outrider.jit import instruction_sets
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.dot_products import DotProduct
from outrider.jit.emitter import I32
from outrider.jit.instruction_sets import FASTEST_FIRST, InstructionSet, choose
from tests.support.running import INSTRUCTION_SETS

GENERIC = os.environ.get("NUMBA_CPU_NAME") == "generic"
ABSENT = [] if GENERIC else [name for name in FASTEST_FIRST if name not in INSTRUCTION_SETS]
COMPILE = """
import sys
from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.jit.compiler import compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST

isa = FASTEST_FIRST[sys.argv[1]]
compile_kernels(all_kernels(isa), isa)
"""


class UnsignedDot(DotProduct):
    """What `vpdpbusd` does, in plain arithmetic."""

    def add(self, total, codes, activations):
        w, x = codes.view(I32), activations.view(I32)
        return total + sum((w >> at & 255) * (x << 24 - at >> 24) for at in range(0, 32, 8))


def test_an_unknown_instruction_set_lists_the_choices():
    with pytest.raises(ConfigError, match=r"'sse' is unknown; choose from .*portable"):
        choose("sse")


@pytest.mark.skipif(not GENERIC, reason="needs a generic target")
def test_a_generic_target_runs_only_the_portable_set():
    assert INSTRUCTION_SETS == ["portable"]
    with pytest.raises(ConfigError, match="does not run on this processor"):
        choose("avx2")


def test_a_set_that_nobody_has_run_must_be_asked_for(monkeypatch):
    monkeypatch.setattr(instruction_sets.numba_config, "CPU_FEATURES", "+avx2,+fma,+f16c,+avxvnni")
    assert (choose(None).name, choose("avx-vnni").name) == ("avx2", "avx-vnni")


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
    kernels = all_kernels(isa)
    check(Library(kernels, isa, compile_kernels(kernels, isa)))


@pytest.mark.absent_set
@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles for the host's family")
@pytest.mark.parametrize("name", [name for name in ABSENT if name.startswith("avx")])
def test_an_absent_set_compiles(name):
    subprocess.run([sys.executable, "-c", COMPILE, name], check=True)


@pytest.mark.parametrize(
    ("system", "capabilities", "chosen"),
    [
        ("linux", 1 << 20, "neon-dotprod"),
        ("linux", 0xFF, "portable"),
        ("darwin", 0, "neon-dotprod"),
    ],
)
def test_arms_dot_product_is_found_without_llvm(monkeypatch, system, capabilities, chosen):
    libc = SimpleNamespace(getauxval={16: capabilities}.get)
    monkeypatch.setattr(instruction_sets.numba_config, "CPU_FEATURES", None)
    monkeypatch.setattr(instruction_sets, "get_host_cpu_features", lambda: "+neon")
    monkeypatch.setattr(instruction_sets, "platform", SimpleNamespace(machine=lambda: "aarch64"))
    monkeypatch.setattr(instruction_sets, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(instruction_sets, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    assert choose(None).name == chosen
