"""Loads the CPU back end's compiled kernels."""

from collections.abc import Callable
from functools import cache, partial

from outrider.backends.cpu.kernels import catalogue
from outrider.backends.cpu.kernels.catalogue import RARE_TYPES
from outrider.backends.cpu.kernels.extra_set import extra_kernels
from outrider.jit.code_cache import object_code, stamp_of
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Kernel

_BUILDER = "outrider.backends.cpu.build"
# A change in any of these files may change the generated code.
_SOURCES = (
    "backends/cpu/**/*.py",
    "backends/noise.py",
    "jit/*.py",
    "weights/*.py",
    "models/specs.py",
    "api/config.py",
)


def main_code(isa: InstructionSet, int8_kv: bool) -> bytes:
    name = f"{isa.name}-int8" if int8_kv else isa.name
    return object_code(name, isa, _BUILDER, _SOURCES, ["int8"] * int8_kv)


@cache
def load_library(isa: InstructionSet, int8_kv: bool = False) -> Library:
    code = main_code(isa, int8_kv)
    return Library(
        catalogue.all_kernels(isa, int8_kv), isa, code, partial(library_with, isa, int8_kv)
    )


def load_trial_library(isa: InstructionSet) -> Library:
    code = object_code(f"{isa.name}-trial", isa, _BUILDER, _SOURCES, ["trial"])
    return Library(catalogue.trial_kernels(isa), isa, code)


def code_stamp(isa: InstructionSet) -> str:
    """Return a digest of all that the kernels are made from."""
    return stamp_of(isa, _SOURCES)


def extra_sets(isa: InstructionSet) -> dict[str, Callable[[InstructionSet], dict[str, Kernel]]]:
    """Name the sets that are compiled apart, each when a model first needs one of its kernels."""
    common = catalogue.layouts_of(isa, catalogue.COMMON_TYPES)
    layouts = [each for each in catalogue.layouts_of(isa, RARE_TYPES) if each not in common]
    return {
        "extra": extra_kernels,
        "encoder": catalogue.encoder_kernels,
        **{kind.name: partial(catalogue.type_kernels, kind) for kind in RARE_TYPES},
        **{layout.name: partial(catalogue.layout_kernels, layout) for layout in layouts},
    }


def library_with(isa: InstructionSet, int8_kv: bool, kernel: str) -> Library:
    name = next(name for name, listed in extra_sets(isa).items() if kernel in listed(isa))
    return _load_extra(isa, int8_kv, name)


@cache
def _load_extra(isa: InstructionSet, int8_kv: bool, name: str) -> Library:
    """The code is the same for any KV cache, but is checked beside the library that is in use."""
    options = [name] + ["int8"] * int8_kv
    code = object_code(f"{isa.name}-{name}", isa, _BUILDER, _SOURCES, options)
    return Library(extra_sets(isa)[name](isa), isa, code)
