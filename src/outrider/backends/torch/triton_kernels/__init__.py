"""`Kernels` for GPUs. No tile, split or order of a sum depends on the number of rows."""

from outrider.backends.torch.triton_kernels.attention import attend
from outrider.backends.torch.triton_kernels.matmul import linear
from outrider.backends.torch.triton_kernels.routing import route
from outrider.backends.torch.triton_kernels.rowwise import activate, norm, rotate, store
from outrider.backends.torch.triton_kernels.sampling import draw

__all__ = ["activate", "attend", "draw", "linear", "norm", "rotate", "route", "store"]
