"""Reads a module's NVFP4 tensors, as ModelOpt or compressed-tensors saves them, as one matrix."""

import math
from functools import cache

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import FloatArray
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.groups import refuse_shapes
from outrider.weights.folders.quantization_config import DeclaredQuantization
from outrider.weights.nvfp4 import NVFP4, Nvfp4Rows, nvfp4_tensor
from outrider.weights.tensor import StoredTensor


def joined(
    name: str,
    _: DeclaredQuantization,
    codes: FolderEntry,
    scales: FolderEntry,
    global_scale: FolderEntry,
    *,
    divides: bool,
) -> StoredTensor:
    """Join the tensors. The blocks' scales are multiplied by the global one, or it `divides`."""
    *stack, outputs, blocks = scales.shape if len(scales.shape) in (2, 3) else (0, 0)
    code_bytes = blocks * NVFP4.block_size // 2
    if codes.shape != (*stack, outputs, code_bytes):
        refuse_shapes("an NVFP4 matrix with blocks of 16", codes, scales)
    if (scale_count := math.prod(global_scale.shape)) not in (1, *stack):
        raise ModelError(
            f"tensor {global_scale.name} has shape {list(global_scale.shape)}, "
            "but NVFP4 has one global scale for a matrix"
        )

    @cache  # Not read at once, since on the hub each read is a request.
    def global_scales() -> FloatArray:
        values = global_scale.rows(0, scale_count, 1).view(np.float32)
        return np.hstack([np.ones_like(values), values][:: 1 if divides else -1])

    def read_rows(first: int, count: int) -> Nvfp4Rows:
        return Nvfp4Rows(
            codes.rows(first, count, code_bytes).ravel(),
            scales.rows(first, count, blocks).ravel(),
            global_scales()[np.arange(first, first + count) // outputs % scale_count],
        )

    return nvfp4_tensor(name, (*stack, outputs, blocks * NVFP4.block_size), read_rows)
