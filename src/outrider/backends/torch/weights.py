"""A model's weights on a device: their types and sizes first, and then the tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import xxhash

from outrider.api.config import Quantization
from outrider.backends.torch.codings import CODINGS
from outrider.backends.torch.planes import Planes, dequantize, empty_planes, row_bytes, store_rows
from outrider.backends.weight_tally import FusedMatrix, Traffic, WeightTally, tensor_of
from outrider.models.inventory import Group, Inventory
from outrider.models.specs import Matrix, Vector
from outrider.system.arrays import ByteArray
from outrider.weights.quantization import Use, convert, decode, running_type
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

DTYPES = {
    WeightType.F32: torch.float32,
    WeightType.F16: torch.float16,
    WeightType.BF16: torch.bfloat16,
}
_SLAB_WEIGHTS = 1 << 24


class DeviceMatrix(FusedMatrix):
    """Counts the bytes of its planes, which are up to a quarter more than those in the file."""

    @property
    def one_expert(self) -> Traffic:
        stored = super().one_expert
        if self.type not in CODINGS:
            return stored
        return stored._replace(bytes=self.outputs * row_bytes(self.type, self.inputs))


class TorchWeightPlan(WeightTally):
    """The weights' types. Unquantized weights, and the operands of matmuls, are `floats`."""

    def __init__(
        self,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        floats: WeightType,
        quantization: Quantization | None,
        use: Use = "target",
    ) -> None:
        def type_of(matrix: Matrix) -> WeightType:
            native = (*(kind for kind in CODINGS if matrix.inputs % kind.block_size == 0), floats)
            if matrix.role == "sensitive":
                native = (WeightType.F32,)
            stored = tensor_of(matrix, tensors).type
            return running_type(stored, quantization, matrix.role, native=native)

        self.floats = floats
        self.vectors = set(inventory.vectors)
        self.groups = {
            group: [DeviceMatrix(tuple(alike), kind) for kind, alike in groupby(group, type_of)]
            for group in inventory.all_groups
        }
        super().__init__(inventory, tensors, self.groups, use)


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A fused matrix on the device, with its experts one below the other.

    Attributes:
        numbers: A row of floats for each output, or the planes of a quantized type.
        bias: For each output.
        dtype: What its matmul's operands are rounded to.
        tiles: The kernels' choice of tile for each number of rows, once they have been tuned.
    """

    fused: FusedMatrix
    numbers: torch.Tensor | Planes
    bias: torch.Tensor | None
    dtype: torch.dtype
    tiles: dict[int, Sequence[Any]] = field(default_factory=dict)

    def floats(self, outputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self.numbers, Planes):
            return dequantize(self.numbers, outputs, self.fused.type)[:, : self.fused.inputs]
        return self.numbers[outputs].float()


class DeviceWeights:
    """A model's weights on the device. A draft head takes those it lacks from its target's."""

    def __init__(
        self,
        plan: TorchWeightPlan,
        device: torch.device,
        advance: Callable[[int], object] = lambda _: None,
        kv_source: "DeviceWeights | None" = None,
    ) -> None:
        self._plan, self._device, self._advance = plan, device, advance
        self._is_outline = device.type == "meta"  # It reads no file, which may not be here yet.
        self.digest = xxhash.xxh3_128()
        self.vectors: dict[Vector, torch.Tensor] = {
            each: self._vector(each) for each in plan.vectors
        }
        self.groups: dict[Group, list[Weight]] = (kv_source.groups if kv_source else {}) | {
            group: list(map(self._upload, parts)) for group, parts in plan.groups.items()
        }

    def _vector(self, vector: Vector) -> torch.Tensor:
        if self._is_outline:
            return torch.empty(vector.size, device=self._device)
        return torch.tensor(self._plan.tensors[vector.name].floats(), device=self._device).flatten()

    def _upload(self, fused: FusedMatrix) -> Weight:
        """Upload a slab at a time, so that neither host nor device ever holds a second copy."""
        kind, shape = fused.type, ((fused.experts or 1) * fused.outputs, fused.inputs)
        if kind in CODINGS:
            numbers = empty_planes(kind, *shape, self._device)
        else:
            numbers = torch.empty(shape, dtype=DTYPES[kind], device=self._device)
        row, height = 0, max(1, _SLAB_WEIGHTS // fused.inputs)
        for matrix in () if self._is_outline else fused.pieces():
            tensor = self._plan.tensors[matrix.name]
            for first in range(0, matrix.outputs, height):
                stored = tensor.rows(first, min(first + height, matrix.outputs))
                self.digest.update(stored.data)
                if not _store(numbers, row, stored, tensor.type, kind):
                    tensor.refuse_its_numbers()
                row += len(stored)
        self._advance(fused.size)
        rounding = DTYPES.get(kind) or DTYPES[self._plan.floats]
        bias = self._bias(fused.matrices)
        return Weight(fused=fused, numbers=numbers, bias=bias, dtype=rounding)

    def _bias(self, matrices: Group) -> torch.Tensor | None:
        if not any(each.bias for each in matrices):
            return None
        biases = [
            self.vectors[m.bias].view(-1, m.outputs)
            if m.bias
            else torch.zeros(m.experts or 1, m.outputs, device=self._device)
            for m in matrices
        ]
        return torch.cat(biases, dim=1).flatten()


def _store(
    numbers: torch.Tensor | Planes, row: int, rows: ByteArray, stored: WeightType, kind: WeightType
) -> bool:
    """Store rows of a file as `kind`, from `row` on. Say whether they are finite."""
    if isinstance(numbers, Planes):
        return store_rows(numbers, row, convert(rows, stored, kind), kind)
    own = numbers[row : row + len(rows)]
    if stored in DTYPES:
        own[:] = torch.tensor(rows, device=own.device).view(DTYPES[stored])
    else:
        own[:] = torch.tensor(decode(rows, stored), device=own.device)
    return bool(own.isfinite().all())
