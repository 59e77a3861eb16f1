"""Joins GGUF's NVFP4 matrices with their global scales, which are tensors of their own."""

import math
from collections.abc import Mapping

import numpy as np

from outrider.api.errors import ModelError
from outrider.weights.nvfp4 import NVFP4, Nvfp4Rows, nvfp4_tensor
from outrider.weights.tensor import StoredTensor, computed

_BLOCKS_TOGETHER = 4  # Their scales come first, and then their codes.
_STORED_BYTES = _BLOCKS_TOGETHER * NVFP4.block_bytes
_ZERO_SCALE = 0x7F  # E4M3's NaN, which ggml reads as zero


def with_global_scales(label: str, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors = dict(stored)
    for name, matrix in stored.items():
        if matrix.type == NVFP4:
            module, experts = name.removesuffix(".weight"), math.prod(matrix.shape[:-2])
            if matrix.shape[-1] % (_BLOCKS_TOGETHER * NVFP4.block_size):
                raise ModelError(f"{label} is damaged: the rows of {name} end inside a block")
            one = computed(name, (experts,), lambda: np.ones(1, np.float32))
            scale = tensors.pop(f"{module}.scale", one)
            scale.require_shape(label, (experts,))
            tensors.pop(f"{module}.input_scale", None)  # for runtimes with 4-bit activations
            tensors[name] = _joined(matrix, scale)
    return tensors


def _joined(matrix: StoredTensor, global_scale: StoredTensor) -> StoredTensor:
    height, row_bytes = matrix.shape[-2], NVFP4.bytes_of(matrix.shape[-1])

    def read_rows(first: int, count: int) -> Nvfp4Rows:
        data = np.frombuffer(matrix.read(first * row_bytes, count * row_bytes), np.uint8)
        scales, codes = np.hsplit(data.reshape(-1, _STORED_BYTES), [_BLOCKS_TOGETHER])
        even, odd = codes.reshape(-1, 4, 2).transpose(2, 0, 1)  # Byte i holds inputs i and i + 8.
        multipliers = global_scale.floats()[np.arange(first, first + count) // height]
        return Nvfp4Rows(
            np.hstack([even & 15 | odd << 4, even >> 4 | odd & 0xF0]),
            np.where(scales == _ZERO_SCALE, 0, scales),
            np.stack([multipliers, np.ones_like(multipliers)], axis=1),
        )

    return nvfp4_tensor(matrix.name, matrix.shape, read_rows)
