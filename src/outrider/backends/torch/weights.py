"""A model's weights on a device: their types and sizes first, and then the tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
import xxhash

from outrider.api.config import Quantization
from outrider.backends.weight_tally import FusedMatrix, WeightTally, tensor_of
from outrider.models.inventory import Group, Inventory
from outrider.models.ops import Matrix, Vector
from outrider.weights.blocks import BLOCK
from outrider.weights.quantization import FLOAT_TYPES, Use, convert, decode, running_type
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

DTYPES = {
    WeightType.F32: torch.float32,
    WeightType.F16: torch.float16,
    WeightType.BF16: torch.bfloat16,
}
NIBBLES = (WeightType.Q4_0, WeightType.MXFP4)
_QUANTIZED = (WeightType.Q8_0, *NIBBLES)
_LARGEST_EXPONENT = 252  # of MXFP4. With the next, its largest code would overflow a float.
_SLAB_WEIGHTS = 1 << 24


class TorchWeightPlan(WeightTally):
    """The weights' types. Unquantized weights, and the operands of matmuls, are `floats`."""

    native_types = (*_QUANTIZED, *FLOAT_TYPES)

    def __init__(
        self,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        floats: WeightType,
        quantization: Quantization | None,
        use: Use = "target",
    ) -> None:
        def type_of(matrix: Matrix) -> WeightType:
            native = (floats,) if matrix.inputs % BLOCK else (*_QUANTIZED, floats)
            if matrix.role == "sensitive":
                native = (WeightType.F32,)
            stored = tensor_of(matrix, tensors).type
            return running_type(stored, quantization, matrix.role, native=native)

        self.floats = floats
        self.vectors = set(inventory.vectors)
        self.groups = {
            group: [FusedMatrix(tuple(alike), kind) for kind, alike in groupby(group, type_of)]
            for group in inventory.all_groups
        }
        super().__init__(inventory, tensors, self.groups, use)


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A fused matrix on the device, with its experts one below the other.

    Attributes:
        numbers: For each output: floats, Q8_0's codes, or bytes of two codes.
        scales: For each output and block: a half float, or MXFP4's biased exponent.
        bias: For each output.
        dtype: What its matmul's operands are rounded to.
    """

    fused: FusedMatrix
    numbers: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    dtype: torch.dtype

    def floats(self, outputs: torch.Tensor | slice) -> torch.Tensor:
        numbers = self.numbers[outputs]
        if self.scales is None:
            return numbers.float()
        scales = self.scales[outputs]
        codes = numbers.unflatten(1, (scales.shape[1], -1))
        if self.fused.type in NIBBLES:
            codes = torch.cat([codes & 15, codes >> 4], dim=2)
        if self.fused.type == WeightType.MXFP4:
            # A code is a float of four bits. Moved into a half float, it is 2 ** 14 times smaller.
            sizes = ((codes & 7).short() << 9).view(torch.float16).float() * 2**14
            codes = torch.where(codes < 8, sizes, -sizes)
            scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
        elif self.fused.type == WeightType.Q4_0:
            codes = codes.float() - 8
        return (codes * scales.float()[..., None]).flatten(1)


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
        self.digest = xxhash.xxh3_128()
        self.vectors: dict[Vector, torch.Tensor] = {
            each: torch.tensor(plan.tensors[each.name].floats(), device=device).flatten()
            for each in plan.vectors
        }
        self.groups: dict[Group, list[Weight]] = (kv_source.groups if kv_source else {}) | {
            group: list(map(self._upload, parts)) for group, parts in plan.groups.items()
        }

    def _upload(self, fused: FusedMatrix) -> Weight:
        """Upload a slab at a time, so that neither host nor device ever holds a second copy."""
        rows, inputs = (fused.experts or 1) * fused.outputs, fused.inputs
        kind, scales = fused.type, None
        if kind in _QUANTIZED:
            scale_type = torch.uint8 if kind == WeightType.MXFP4 else torch.float16
            scales = self._empty(rows, inputs // BLOCK, scale_type)
        dtype = DTYPES.get(kind) or (torch.int8 if kind == WeightType.Q8_0 else torch.uint8)
        numbers, row = self._empty(rows, inputs // 2 if kind in NIBBLES else inputs, dtype), 0
        for matrix in fused.pieces():
            own = slice(row, row := row + matrix.outputs)
            own_scales = None if scales is None else scales[own]
            _fill(self._plan.tensors[matrix.name], kind, numbers[own], own_scales, self.digest)
        self._advance(fused.size)
        rounding = DTYPES.get(kind) or DTYPES[self._plan.floats]
        bias = self._bias(fused.matrices)
        return Weight(fused=fused, numbers=numbers, scales=scales, bias=bias, dtype=rounding)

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

    def _empty(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self._device)


def _fill(
    tensor: StoredTensor,
    kind: WeightType,
    numbers: torch.Tensor,
    scales: torch.Tensor | None,
    digest: xxhash.xxh3_128,
) -> None:
    height = max(1, _SLAB_WEIGHTS // tensor.shape[1])
    for first in range(0, len(numbers), height):
        slab = slice(first, min(first + height, len(numbers)))
        stored = tensor.rows(slab.start, slab.stop)
        digest.update(stored.data)
        if scales is None:
            if tensor.type in DTYPES:
                values = torch.tensor(stored).view(DTYPES[tensor.type])
            else:
                values = torch.tensor(decode(stored, tensor.type))
            numbers[slab] = values.to(numbers.device)
        else:
            blocks = convert(stored, tensor.type, kind).reshape(len(stored), scales.shape[1], -1)
            head = scales.element_size()
            scales[slab] = torch.tensor(blocks[..., :head]).flatten(1).view(scales.dtype)
            numbers[slab] = torch.tensor(blocks[..., head:]).flatten(1).view(numbers.dtype)
        magnitudes = (numbers if scales is None else scales)[slab]
        sound = (
            magnitudes <= _LARGEST_EXPONENT if kind == WeightType.MXFP4 else magnitudes.isfinite()
        )
        if not sound.is_meta and not sound.all():
            tensor.refuse_its_numbers()
