"""Run as a child process: compiles the kernels, checks them, and prints their object code."""

import sys

from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.backends.cpu.self_check import check
from outrider.jit.code_cache import hand_over
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST


def main(isa_name: str, kv_cache_dtype: str | None = None) -> None:
    isa = FASTEST_FIRST[isa_name]
    kernels = all_kernels(isa, int8_kv=kv_cache_dtype == "int8")
    code = compile_kernels(kernels, isa)
    check(Library(kernels, isa, code))
    hand_over(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
