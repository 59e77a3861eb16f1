"""Run as a child process: compiles the kernels, checks them, and prints their object code."""

import sys

from outrider.backends.cpu.adapter_check import check_adapters
from outrider.backends.cpu.kernels.catalogue import EXTRA_SETS, all_kernels, trial_kernels
from outrider.backends.cpu.library import main_code
from outrider.backends.cpu.self_check import EXTRA_CHECKS, check
from outrider.jit.code_cache import hand_over, report_share
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST


def main(isa_name: str, *options: str) -> None:
    isa, int8_kv = FASTEST_FIRST[isa_name], "int8" in options
    kernels = all_kernels(isa, int8_kv)
    if "trial" in options:
        code = compile_kernels(trial_kernels(isa), isa, report=report_share)
    elif name := next((each for each in options if each in EXTRA_SETS), None):
        code = compile_kernels(extra := EXTRA_SETS[name](isa), isa, report=report_share)
        linked = Library(extra, isa, code)
        EXTRA_CHECKS[name](Library(kernels, isa, main_code(isa, int8_kv), lambda _: linked))
    else:
        code = compile_kernels(kernels, isa, report=report_share)
        check(library := Library(kernels, isa, code))
        check_adapters(library)
    hand_over(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
