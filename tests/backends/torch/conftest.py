import os

import pytest

from tests.support.running import ON_GPU


@pytest.fixture(scope="session")
def kernels():
    """Triton decides between compiling and interpreting when it is first imported."""
    assert ON_GPU or os.environ.get("TRITON_INTERPRET") == "1", "run these by `make test-torch`"
    from outrider.backends.torch import triton_kernels

    return triton_kernels
