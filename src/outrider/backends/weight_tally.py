"""What a model's weights add up to, however a back end lays them out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from outrider.models.inventory import Group, Inventory
from outrider.models.specs import Matrix
from outrider.weights.quantization import Use, running_type
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType


class Traffic(NamedTuple):
    """The weights that a pass reads: their number, each a multiply-add a row, and their bytes."""

    products: int
    bytes: int


@dataclass(frozen=True)
class FusedMatrix:
    """Matrices of one type that share their input, and so are one matmul."""

    matrices: Group
    type: WeightType

    @property
    def outputs(self) -> int:
        return sum(matrix.outputs for matrix in self.matrices)

    @property
    def inputs(self) -> int:
        return self.matrices[0].inputs

    @property
    def experts(self) -> int:
        return self.matrices[0].experts

    @property
    def one_expert(self) -> Traffic:
        """Return the traffic of one expert, or of the whole matrix if it has no experts."""
        weights = self.outputs * self.inputs
        return Traffic(weights, self.type.bytes_of(weights) + self.outputs * self.type.header_bytes)

    @property
    def size(self) -> int:
        return self.one_expert.bytes * (self.experts or 1)

    def pieces(self) -> Iterator[Matrix]:
        """Yield the stored matrices in the order of memory, which is expert by expert."""
        return chain.from_iterable(zip(*(matrix.parts() for matrix in self.matrices), strict=True))


class WeightTally:
    """A model's sizes and types, known before any weight is read. A back end adds its layout.

    Attributes:
        one_row: What a pass of one row reads. An embedding table does not count.
        one_expert: The extra that it reads if every MoE layer runs one more expert.
    """

    def __init__(
        self,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        groups: Mapping[Group, Sequence[FusedMatrix]],
        use: Use,
    ) -> None:
        self.tensors, self.use = tensors, use
        self._parts = [part for parts in groups.values() for part in parts]
        self.size = sum(part.size for part in self._parts)
        self.routing = inventory.moe_layers[0].routing if inventory.moe_layers else None
        multiplied = [part for group in set(inventory.groups) for part in groups[group]]
        self._routed = {m for each in inventory.moe_layers for m in (each.gate, each.up, each.down)}
        routed = [part for part in multiplied if part.matrices[0] in self._routed]
        # A stack that is not routed has a matrix for each head, and all of them run.
        stacks = (part for part in multiplied if part.matrices[0] not in self._routed)
        always = [part for part in stacks for _ in range(part.experts or 1)]
        self.one_row = _traffic(always + routed * (self.routing.chosen if self.routing else 0))
        self.one_expert = _traffic(routed)

    @property
    def types(self) -> list[WeightType]:
        """List the types that the weights run as, the one with the most bytes first."""
        sizes = Counter[WeightType]()
        for part in self._parts:
            sizes[part.type] += part.size
        return [kind for kind, _ in sizes.most_common()]

    @property
    def type_names(self) -> str:
        """Join the types' names, as in "q4_0+q8_0"."""
        return "+".join(kind.name.lower() for kind in self.types)

    @property
    def row_bytes(self) -> int:
        """Estimate a pass's buffers for one row. Layers share those of matrices of one shape."""
        chosen = self.routing.chosen if self.routing else 1
        shapes = {
            (p.inputs, p.outputs, chosen if p.matrices[0] in self._routed else p.experts or 1)
            for p in self._parts
        }
        return sum(4 * (inputs + outputs) * copies for inputs, outputs, copies in shapes)

    def saved_by_q4_0(self) -> int:
        """Estimate the bytes that `--quantization q4_0` would save. It spares most GGUF files."""
        saved = 0
        for part in self._parts:
            for matrix in part.matrices:
                stored, drafting = tensor_of(matrix, self.tensors).type, self.use != "target"
                kind = running_type(stored, "q4_0", matrix.role, drafting)
                weights = matrix.outputs * matrix.inputs * (matrix.experts or 1)
                saved += part.type.bytes_of(weights) - kind.bytes_of(weights)
        return saved

    def conversions(self) -> set[tuple[WeightType, WeightType]]:
        """Return every pair of a stored type and a type that it runs as."""
        return {
            (tensor_of(matrix, self.tensors).type, part.type)
            for part in self._parts
            for matrix in part.matrices
        }


def tensor_of(matrix: Matrix, tensors: Mapping[str, StoredTensor]) -> StoredTensor:
    """Return a matrix's stored tensor. The first expert's stands for all the experts."""
    return tensors[next(matrix.parts()).name]


def _traffic(parts: Iterable[FusedMatrix]) -> Traffic:
    each = [part.one_expert for part in parts]
    return Traffic(sum(one.products for one in each), sum(one.bytes for one in each))
