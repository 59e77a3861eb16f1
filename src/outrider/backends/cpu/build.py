"""Run as a child process: compiles the kernels, checks them, and prints their object code."""

import sys

from outrider.backends.cpu.kernels.catalogue import all_kernels, extra_kernels, trial_kernels
from outrider.backends.cpu.library import main_code
from outrider.backends.cpu.self_check import check, check_extra
from outrider.jit.code_cache import hand_over, report_share
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST


def main(isa_name: str, *options: str) -> None:
    isa, int8_kv = FASTEST_FIRST[isa_name], "int8" in options
    kernels = all_kernels(isa, int8_kv)
    if "trial" in options:
        code = compile_kernels(trial_kernels(isa), isa, report=report_share)
    elif "extra" in options:
        code = compile_kernels(extra := extra_kernels(isa), isa, report=report_share)
        linked = Library(extra, isa, code)
        check_extra(Library(kernels, isa, main_code(isa, int8_kv), lambda: linked))
    else:
        code = compile_kernels(kernels, isa, report=report_share)
        check(Library(kernels, isa, code))
    hand_over(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
