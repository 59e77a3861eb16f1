import os

import numpy as np
import pytest

from tests.support.running import ON_GPU


def dot_in_order(_builder, left, right, start, *_precision):
    """The interpreter's own calls BLAS, which on AVX2 rounds a row by its place in the tile."""
    columns, rows = left.data[:, :, None], right.data[None, :, :]
    products = np.multiply(columns, rows, dtype=start.data.dtype)
    return type(start)(start.data + products.cumsum(axis=1)[:, -1], start.dtype.scalar)


def with_loop_bounds(patch_tensor):
    """Triton 3.6 makes a loop's bound of an array of one number, which NumPy 2.4 refuses."""

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    return patched


@pytest.fixture(scope="session")
def kernels():
    """Triton decides between compiling and interpreting when it is first imported."""
    assert ON_GPU or os.environ.get("TRITON_INTERPRET") == "1", "run these by `make test-torch`"
    from triton.runtime import interpreter

    from outrider.backends.torch import triton_kernels

    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_order)
            patch_tensor = with_loop_bounds(interpreter._patch_lang_tensor)
            patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        yield triton_kernels
