import os

import numpy as np
import pytest

from tests.support.running import ON_GPU


def dot_in_order(_builder, left, right, start, *_precision):
    """The interpreter's own calls BLAS, which on AVX2 rounds a row by its place in the tile."""
    columns, rows = left.data[:, :, None], right.data[None, :, :]
    products = np.multiply(columns, rows, dtype=start.data.dtype)
    return type(start)(start.data + products.cumsum(axis=1)[:, -1], start.dtype.scalar)


@pytest.fixture(scope="session")
def kernels():
    """Triton decides between compiling and interpreting when it is first imported."""
    assert ON_GPU or os.environ.get("TRITON_INTERPRET") == "1", "run these by `make test-torch`"
    from outrider.backends.torch import triton_kernels

    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_in_order)
        yield triton_kernels
