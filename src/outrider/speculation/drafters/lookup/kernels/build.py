"""Run as a child process: compiles the matcher and prints its object code."""

import sys

from outrider.jit.code_cache import hand_over, report_share
from outrider.jit.compiler import compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST
from outrider.speculation.drafters.lookup.kernels.drafting import KERNELS

if __name__ == "__main__":
    hand_over(compile_kernels(KERNELS, FASTEST_FIRST[sys.argv[1]], report=report_share))
