"""LoRA on a device, from the batch-invariant matmul and elementwise ops alone.

A pass runs each adapter that its batch uses over all its rows, and a row takes the result only if
its scale is not zero. The scales lie in buffers that never move, so a CUDA graph serves every batch
of one shape that uses the same set of adapters.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.backends.step import Batch
from outrider.backends.torch.device import Device
from outrider.backends.torch.fusion import FusingOps, computed
from outrider.backends.torch.ops import TorchOps
from outrider.backends.torch.tables import TableShape
from outrider.backends.torch.weights import DTYPES, Weight
from outrider.backends.weight_tally import FusedMatrix
from outrider.models.adapters import AdapterWeights
from outrider.models.specs import Matrix
from outrider.system.arrays import FloatArray

_RANK_MULTIPLE = 16  # so that rows stay aligned for the GPU's wide loads
_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}


class DeviceAdapter(NamedTuple):
    """`scales` has each row's scale in the present batch."""

    pairs: Mapping[Matrix, tuple[Weight, Weight]]
    scales: Tensor

    @classmethod
    def of(
        cls, weights: AdapterWeights, device: Device, dtype: torch.dtype, rows: int
    ) -> "DeviceAdapter":
        def uploaded(numbers: FloatArray) -> Weight:
            fused = FusedMatrix((Matrix("lora", *numbers.shape),), _TYPES[dtype])
            on_device = torch.from_numpy(numbers).to(device.place, dtype).contiguous()
            return Weight(fused=fused, numbers=on_device, bias=None, dtype=dtype)

        pairs = {}
        for matrix, (a, b) in weights.items():
            more, none = (0, -len(a) % _RANK_MULTIPLE), (0, 0)
            pairs[matrix] = uploaded(np.pad(a, (more, none))), uploaded(np.pad(b, (none, more)))
        if device.pads:  # so that no request waits for Triton's compiler
            by_shape = {weight.fused: weight for pair in pairs.values() for weight in pair}
            heights = {height for shape in device.shapes(rows) for height in shape}
            for weight, height in product(by_shape.values(), heights):
                x = torch.zeros(height, weight.fused.inputs, dtype=dtype, device=device.place)
                device.kernels.linear(x, weight)
        return cls(pairs, torch.zeros(rows, device=device.place))


def fill_scales(
    adapters: Sequence[DeviceAdapter], batch: Batch, shape: TableShape, device: Device
) -> tuple[int, ...]:
    """Queue the copy of each row's scales, and return the ids of the adapters that are in use."""
    by_row: dict[int, FloatArray] = {}
    row = 0
    for segment in batch:
        for id_, scale in segment.adapters:
            scales = by_row.setdefault(id_, np.zeros(shape.rows, np.float32))
            scales[row : row + len(segment.tokens)] = scale
        row += len(segment.tokens)
    for id_, scales in by_row.items():
        adapters[id_].scales[: shape.rows].copy_(device.upload(scales))
    return tuple(sorted(by_row))


class AdaptedOps(FusingOps):
    """The ops of a model that takes adapters, even in a pass that uses none.

    They never fuse a gate with its activation, since an adapter comes between the two, and a row
    must round the same whether or not its neighbours have one.
    """

    def __init__(self, adapters: Sequence[DeviceAdapter], **fields: Any) -> None:
        super().__init__(**fields)
        self._adapters = adapters

    def linear(self, x: Any, matrix: Matrix, residual: Any = None) -> Tensor:
        x = computed(x)
        return self._adapted(super().linear(x, matrix, residual), x, matrix)

    def linears(self, x: Any, *matrices: Matrix) -> Sequence[Tensor]:
        x = computed(x)
        results = zip(TorchOps.linears(self, x, *matrices), matrices, strict=True)
        return [self._adapted(y, x, matrix) for y, matrix in results]

    def _adapted(self, y: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        for pairs, by_row in self._adapters:
            if matrix in pairs:
                scales = by_row[self.rows.outputs] if self._has_only_outputs else by_row[: len(x)]
                a, b = pairs[matrix]
                added = self.kernels.linear(self.kernels.linear(x, a), b) * scales[:, None]
                y = torch.where(scales[:, None] != 0, y + added, y)
        return y
