"""`Kernels` for GPUs. No split or order of a sum depends on the number of rows."""

from outrider.backends.torch.triton_kernels.attention import attend
from outrider.backends.torch.triton_kernels.matmul import linear
from outrider.backends.torch.triton_kernels.recurrence import gated_delta_rule
from outrider.backends.torch.triton_kernels.routing import route
from outrider.backends.torch.triton_kernels.rowwise import (
    activate,
    norm,
    rotate,
    rotate_and_store,
    store_inputs,
)
from outrider.backends.torch.triton_kernels.sampling import gumbel

__all__ = [
    "activate",
    "attend",
    "gated_delta_rule",
    "gumbel",
    "linear",
    "norm",
    "rotate",
    "rotate_and_store",
    "route",
    "store_inputs",
]
