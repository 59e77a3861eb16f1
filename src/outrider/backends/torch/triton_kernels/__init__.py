"""`Kernels` for GPUs. No split or order of a sum depends on the number of rows."""

from outrider.backends.torch.triton_kernels.attention import attend
from outrider.backends.torch.triton_kernels.matmul import gated, linear
from outrider.backends.torch.triton_kernels.recurrence import gated_delta_rule
from outrider.backends.torch.triton_kernels.rope import rotate, rotate_and_store
from outrider.backends.torch.triton_kernels.routing import route
from outrider.backends.torch.triton_kernels.rowwise import activate, norm, store_inputs
from outrider.backends.torch.triton_kernels.sampling import draw

__all__ = [
    "activate",
    "attend",
    "draw",
    "gated",
    "gated_delta_rule",
    "linear",
    "norm",
    "rotate",
    "rotate_and_store",
    "route",
    "store_inputs",
]
