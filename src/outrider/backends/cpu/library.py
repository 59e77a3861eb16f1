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
def load_library(isa: InstructionSet, int8_kv: bool = False) -> Library:
    name = f"{isa.name}-int8" if int8_kv else isa.name
    code = object_code(name, isa, "outrider.backends.cpu.build", _SOURCES, ["int8"] * int8_kv)
    return Library(all_kernels(isa, int8_kv), isa, code)
