"""`Kernels` for GPUs. No split or order of a sum depends on the number of rows."""

from outrider.backends.torch.triton_kernels.attention import attend
from outrider.backends.torch.triton_kernels.indexer import select_positions, store_index_keys
from outrider.backends.torch.triton_kernels.latent_attention import attend_latent
from outrider.backends.torch.triton_kernels.matmul import gated, linear
from outrider.backends.torch.triton_kernels.recurrence import gated_delta_rule
from outrider.backends.torch.triton_kernels.rope import rotate, rotate_and_store
from outrider.backends.torch.triton_kernels.routing import route
from outrider.backends.torch.triton_kernels.rowwise import activate, norm, store_inputs
from outrider.backends.torch.triton_kernels.sampling import draw
from outrider.backends.torch.triton_kernels.streams import (
    read_streams,
    stream_coefficients,
    write_streams,
)

__all__ = [
    "activate",
    "attend",
    "attend_latent",
    "draw",
    "gated",
    "gated_delta_rule",
    "linear",
    "norm",
    "read_streams",
    "rotate",
    "rotate_and_store",
    "route",
    "select_positions",
    "store_index_keys",
    "store_inputs",
    "stream_coefficients",
    "write_streams",
]
