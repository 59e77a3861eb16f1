"""Reads a module's NVFP4 tensors, as ModelOpt or compressed-tensors saves them, as one matrix."""

import math
from functools import cache

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import FloatArray
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.nvfp4 import NVFP4, Nvfp4Rows, nvfp4_tensor
from outrider.weights.tensor import StoredTensor


def joined(
    name: str, codes: FolderEntry, scales: FolderEntry, global_scale: FolderEntry, *, divides: bool
) -> StoredTensor:
    """Join the tensors. The blocks' scales are multiplied by the global one, or it `divides`."""
    rows, blocks = scales.shape if len(scales.shape) == 2 else (0, 0)
    code_bytes = blocks * NVFP4.block_size // 2
    if codes.shape != (rows, code_bytes) or 0 in codes.shape:
        raise ModelError(
            f"the shapes of {codes.name}, {list(codes.shape)}, and of its scales, "
            f"{list(scales.shape)}, are not those of an NVFP4 matrix with blocks of 16"
        )
    if math.prod(global_scale.shape) != 1:
        raise ModelError(
            f"tensor {global_scale.name} has shape {list(global_scale.shape)}, "
            "but NVFP4 has one global scale for a matrix"
        )

    @cache  # Not read at once, since on the hub each read is a request.
    def global_scales() -> FloatArray:
        [value] = np.frombuffer(global_scale.read(0, 4), np.float32)
        return np.array([1, value] if divides else [value, 1], np.float32)

    def read_rows(first: int, count: int) -> Nvfp4Rows:
        return Nvfp4Rows(
            np.frombuffer(codes.read(first * code_bytes, count * code_bytes), np.uint8),
            np.frombuffer(scales.read(first * blocks, count * blocks), np.uint8),
            global_scales(),
        )

    return nvfp4_tensor(name, (rows, blocks * NVFP4.block_size), read_rows)
