"""What a model's weights add up to, however a back end lays them out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from outrider.models.inventory import Group, Inventory
from outrider.models.ops import Matrix
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType


class Traffic(NamedTuple):
    """The weights that a pass reads: their number, each a multiply-add a row, and their bytes."""

    products: int
    bytes: int


class WeightGroup(Protocol):
    """Matrices of one type that share their input, and so are one fused matmul."""

    @property
    def matrices(self) -> Group: ...

    @property
    def type(self) -> WeightType: ...

    @property
    def size(self) -> int: ...

    @property
    def one_expert(self) -> Traffic:
        """Return the traffic of one expert, or of the whole group if it has no experts."""


class WeightTally:
    """A model's sizes and types, known before any weight is read. A back end adds its layout.

    Attributes:
        native_types: The types that the back end has kernels for.
        one_row: What a pass of one row reads. An embedding table does not count.
        one_expert: The extra that it reads if every MoE layer runs one more expert.
    """

    native_types: tuple[WeightType, ...]

    def __init__(
        self,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        groups: Mapping[Group, Sequence[WeightGroup]],
        use: Use,
    ) -> None:
        self.tensors, self.use = tensors, use
        self._parts = [part for parts in groups.values() for part in parts]
        self.size = sum(part.size for part in self._parts)
        self.routing = inventory.mixtures[0].routing if inventory.mixtures else None
        multiplied = [part for group in set(inventory.groups) for part in groups[group]]
        routed = [part for part in multiplied if part.matrices[0].experts]
        always = [part for part in multiplied if not part.matrices[0].experts]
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


def _traffic(parts: Iterable[WeightGroup]) -> Traffic:
    each = [part.one_expert for part in parts]
    return Traffic(sum(one.products for one in each), sum(one.bytes for one in each))
