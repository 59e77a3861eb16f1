"""Dependent launch (PDL): from compute capability 9.0, a kernel starts before the last ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    *arguments: object,
    fuses: bool = True,
    **named: object,
) -> None:
    """Launch a kernel, which must call `await_inputs` before it touches any memory.

    If it `fuses`, the compiler may round a product and a sum once.
    """
    # Fusion is named because its default differs between Triton's releases.
    kernel[grid](*arguments, **named, launch_pdl=cuda_capability_geq(9), enable_fp_fusion=fuses)


@triton.jit
def await_inputs() -> None:
    if tl.constexpr(cuda_capability_geq(9)):
        gdc_wait()
        gdc_launch_dependents()
