"""Dependent launch (PDL): from compute capability 9.0, a kernel starts before the last ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_launches = ContextVar("launches", default=True)


@contextmanager
def without_launching() -> Iterator[None]:
    token = _launches.set(False)
    try:
        yield
    finally:
        _launches.reset(token)


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    *arguments: object,
    fuses: bool = True,
    **named: object,
) -> None:
    """Launch a kernel, which must wait for the previous one before it touches any but weights.

    If it `fuses`, the compiler may round a product and a sum once.
    """
    if not _launches.get():
        return
    # Fusion is named because its default differs between Triton's releases.
    kernel[grid](*arguments, **named, launch_pdl=cuda_capability_geq(9), enable_fp_fusion=fuses)


@triton.jit
def await_inputs() -> None:
    """Begin a small kernel. The next matmul can start early, and ask for its weights meanwhile."""
    start_next()
    await_previous()


@triton.jit
def await_previous() -> None:
    if tl.constexpr(cuda_capability_geq(9)):
        gdc_wait()


@triton.jit
def start_next() -> None:
    if tl.constexpr(cuda_capability_geq(9)):
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes from each address to be brought to L2. Both are multiples of 16."""
    if tl.constexpr(cuda_capability_geq(9)):
        code: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l,r", [addresses, size], tl.int32, False, pack=1)
