"""Loads the CPU back end's compiled kernels."""

from functools import cache

from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.jit.code_cache import object_code
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet

# A change in any of these files may change the generated code.
_SOURCES = (
    "backends/cpu/**/*.py",
    "backends/noise.py",
    "jit/*.py",
    "weights/*.py",
    "models/ops.py",
    "api/config.py",
)


@cache
def load_library(isa: InstructionSet) -> Library:
    code = object_code(isa.name, isa, "outrider.backends.cpu.build", _SOURCES)
    return Library(all_kernels(isa), isa, code)
