"""Run as a child process: compiles the kernels, checks them, and prints their object code."""

import sys
from collections.abc import Callable
from functools import partial

from outrider.backends.cpu.adapter_check import check_adapters
from outrider.backends.cpu.kernels.catalogue import RARE_TYPES, all_kernels, trial_kernels
from outrider.backends.cpu.library import extra_sets, library_with, main_code
from outrider.backends.cpu.self_check import check, check_encoder, check_extra, check_type
from outrider.jit.code_cache import hand_over, report_share
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST

# A layout of activations has no check of its own, since that of a type which reads it covers it.
_EXTRA_CHECKS: dict[str, Callable[[Library], None]] = {
    "extra": check_extra,
    "encoder": check_encoder,
    **{kind.name: partial(check_type, kind=kind) for kind in RARE_TYPES},
}


def main(isa_name: str, *options: str) -> None:
    isa, int8_kv = FASTEST_FIRST[isa_name], "int8" in options
    kernels = all_kernels(isa, int8_kv)
    if "trial" in options:
        code = compile_kernels(trial_kernels(isa), isa, report=report_share)
    elif name := next((each for each in options if each in extra_sets(isa)), None):
        code = compile_kernels(extra := extra_sets(isa)[name](isa), isa, report=report_share)
        linked = Library(extra, isa, code)

        def holder(kernel: str) -> Library:
            return linked if kernel in extra else library_with(isa, int8_kv, kernel)

        if name in _EXTRA_CHECKS:
            _EXTRA_CHECKS[name](Library(kernels, isa, main_code(isa, int8_kv), holder))
    else:
        code = compile_kernels(kernels, isa, report=report_share)
        check(library := Library(kernels, isa, code))
        check_adapters(library)
    hand_over(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
