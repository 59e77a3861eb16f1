"""What can be checked of macOS without a Mac: that the linker a Mac runs takes the kernels."""

import marshal
import struct

import pytest

from outrider.backends.cpu.kernels.catalogue import all_kernels, encoder_kernels, type_kernels
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import NEON_I8MM, PORTABLE
from outrider.speculation.drafters.lookup.kernels.drafting import KERNELS
from outrider.weights.types import WeightType

pytestmark = pytest.mark.absent_set

TRIPLE, MACH_O_FOR_ARM64, LC_SYMTAB, N_TYPE = "arm64-apple-darwin23.0.0", "cffaedfe0c000001", 2, 0xE
IN_ITS_C_LIBRARY = {"_bzero", "_memcpy", "_memmove", "_memset", "_memset_pattern16"}


def undefined_symbols(code):
    """The linker leaves a symbol that it cannot find as a null pointer, and says nothing."""
    at = 32
    while (command := struct.unpack_from("<6I", code, at))[0] != LC_SYMTAB:
        at += command[1]
    _, _, symbols, count, names, _ = command
    entries = struct.iter_unpack("<IB11x", code[symbols : symbols + 16 * count])
    starts = (names + name for name, kind in entries if not kind & N_TYPE)
    return {code[start : code.index(0, start)].decode() for start in starts}


def link_for_macos(kernels, isa):
    """Return the symbols that the code needs from elsewhere than the C library."""
    code = compile_kernels(kernels, isa, TRIPLE)
    objects = marshal.loads(code)
    assert all(each.hex().startswith(MACH_O_FOR_ARM64) for each in objects)
    addresses = Library(kernels, isa, code, triple=TRIPLE).addresses
    assert len(set(addresses.values()) - {0}) == len(kernels)
    return set().union(*map(undefined_symbols, objects)) - IN_ITS_C_LIBRARY


def test_a_models_kernels_link_for_apple_silicon():
    kernels = all_kernels(NEON_I8MM) | all_kernels(NEON_I8MM, True) | extra_kernels(NEON_I8MM)
    kernels |= encoder_kernels(NEON_I8MM) | type_kernels(WeightType.IQ2_XS, NEON_I8MM)
    assert link_for_macos(kernels, NEON_I8MM) == set()


def test_the_lookups_kernels_need_only_what_python_gives_them():
    assert link_for_macos(KERNELS, PORTABLE) == {"_PyLong_AsLongLong", "_PyLong_FromLongLong"}
