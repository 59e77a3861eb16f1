"""Builds an NVFP4 tensor from its codes, block scales and global scale, whatever file holds them.

A weight is `e2m1(code) * (e4m3(scale) * multiplier / divisor)`. The last two are the matrix's
global scale: ModelOpt multiplies by its own and compressed-tensors divides, and a reciprocal would
be rounded. Every row begins with both, so rows can be cut out and fused with any other matrix's.
Then come its blocks: a scale, and eight bytes in which the low nibble is the earlier input.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.tensor import StoredTensor, in_rows
from outrider.weights.types import WeightType

NVFP4 = WeightType.NVFP4
LARGEST_SCALE = 0x7E  # 448. The next byte is NaN, and the rest are negative.
_LARGEST_WEIGHT = np.float32(6 * 448)
_MAGNITUDES = 0x77  # Two codes without their signs.


class Nvfp4Rows(NamedTuple):
    """Some rows' numbers. The global scales are a multiplier and a divisor, for each row or all."""

    codes: ByteArray
    scales: ByteArray
    global_scales: FloatArray


def nvfp4_tensor(
    name: str, shape: tuple[int, ...], read_rows: Callable[[int, int], Nvfp4Rows]
) -> StoredTensor:
    """Return a tensor whose scales are checked as they are read, so that no kernel has to.

    `read_rows` takes a first row and a count, which go straight through stacked matrices.
    """
    row_bytes = NVFP4.header_bytes + NVFP4.bytes_of(shape[-1])

    def rows(first: int, height: int) -> ByteArray:
        codes, scales, global_scales = read_rows(first, height)
        _require_usable(name, codes, scales, global_scales)
        headers = np.broadcast_to(global_scales.view(np.uint8), (height, NVFP4.header_bytes))
        blocks = np.hstack([scales.reshape(-1, 1), codes.reshape(-1, NVFP4.block_size // 2)])
        return np.hstack([headers, blocks.reshape(height, NVFP4.bytes_of(shape[-1]))])

    return StoredTensor(name=name, type=NVFP4, shape=shape, read=in_rows(row_bytes, rows))


def _require_usable(
    name: str, codes: ByteArray, scales: ByteArray, global_scales: FloatArray
) -> None:
    if (scales > LARGEST_SCALE).any():
        raise ModelError(f"tensor {name} is damaged: a block's scale is NaN or negative")
    with np.errstate(all="ignore"):
        largest = _LARGEST_WEIGHT * global_scales[..., 0] / global_scales[..., 1]
    if not (np.isfinite(largest).all() and np.isfinite(global_scales).all()):
        raise ModelError(f"tensor {name} is damaged: its global scale is NaN or out of range")
    if (global_scales < 0).any():
        raise ModelError(f"tensor {name} is damaged: its global scale is negative")
    if (erased := largest == 0).any():  # A writer gives this scale to a matrix of zeros.
        has_weights = (codes.reshape(*scales.shape, -1) & _MAGNITUDES).any(-1) & (scales > 0)
        if (erased & has_weights.reshape(erased.size, -1).any(-1)).any():
            raise ModelError(f"tensor {name} is damaged: its global scale is zero")
