"""The back end's compiled kernels."""

from functools import cache

from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.jit.code_cache import object_code
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet

_SOURCE_FOLDERS = ("backends/cpu", "jit", "weights", "core")


@cache
def load_library(isa: InstructionSet) -> Library:
    code = object_code(isa.name, isa, "outrider.backends.cpu.build", _SOURCE_FOLDERS)
    return Library(all_kernels(isa), isa, code)
