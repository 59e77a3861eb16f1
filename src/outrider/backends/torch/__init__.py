"""The back end for GPUs, on PyTorch and Triton. It is imported only when it is chosen."""
