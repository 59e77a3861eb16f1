"""What can be checked of macOS without a Mac: that its linker takes the kernels."""

import subprocess
import sys

import pytest

# This is the linker that a Mac runs. It aborts on a relocation or a symbol that it does not know.
# It may know only of functions that macOS's C library and Python have.
LINK = """
from llvmlite import binding
from outrider.backends.cpu.kernels.catalogue import all_kernels, extra_kernels
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import NEON_I8MM, PORTABLE
from outrider.speculation.drafters.lookup.kernels.drafting import KERNELS

TRIPLE, MACH_O_FOR_ARM64 = "arm64-apple-darwin23.0.0", bytes.fromhex("cffaedfe0c000001")
for name in "bzero", "memcpy", "memmove", "memset", "PyLong_AsLongLong", "PyLong_FromLongLong":
    binding.add_symbol(f"_{name}", 1 << 40)
of_models = all_kernels(NEON_I8MM) | all_kernels(NEON_I8MM, True) | extra_kernels(NEON_I8MM)
for kernels, isa in (of_models, NEON_I8MM), (KERNELS, PORTABLE):
    code = compile_kernels(kernels, isa, TRIPLE)
    assert code.startswith(MACH_O_FOR_ARM64)
    addresses = Library(kernels, isa, code, triple=TRIPLE).addresses
    assert all(addresses.values()) and len(set(addresses.values())) == len(kernels)
"""


@pytest.mark.absent_set
def test_the_kernels_compile_and_link_for_apple_silicon():
    subprocess.run([sys.executable, "-c", LINK], check=True)
