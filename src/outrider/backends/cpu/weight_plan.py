"""Where each matrix will lie and in what type, known before any weight is read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from gguf import GGMLQuantizationType as Type

from outrider.backends.cpu.formats import PanelFormat, panel_format
from outrider.backends.interface import Traffic
from outrider.core.arrays import round_up
from outrider.core.config import Quantization
from outrider.core.inventory import Group, Inventory
from outrider.core.ops import Matrix
from outrider.jit.instruction_sets import InstructionSet
from outrider.weights.blocks import BLOCK
from outrider.weights.quantization import NATIVE_TYPES, Use, running_type
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class Packed:
    """Matrices of one type that share their input, end to end, and so on for each expert.

    Each is padded with zeros to whole blocks, both ways.
    """

    matrices: Group
    format: PanelFormat
    offset: int

    @property
    def outputs(self) -> int:
        return sum(round_up(matrix.outputs, BLOCK) for matrix in self.matrices)

    @property
    def inputs(self) -> int:
        return round_up(self.matrices[0].inputs, BLOCK)

    @property
    def experts(self) -> int:
        return self.matrices[0].experts

    @property
    def panels(self) -> int:
        return self.outputs // self.format.isa.lanes

    @property
    def panel_bytes(self) -> int:
        return int(self.format.panel_bytes(self.inputs))

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes * (self.experts or 1)


class WeightPlan:
    """
    Attributes:
        packed: Everything, in the order of memory, which is that of a pass.
        groups: The parts of each group, which are several if its matrices differ in type.
    """

    def __init__(
        self,
        isa: InstructionSet,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        quantization: Quantization | None,
        use: Use = "target",
    ) -> None:
        self.isa = isa
        self.full_precision = quantization == "none"
        self._quantization = quantization
        self.use, self.native_types = use, NATIVE_TYPES
        self.tensors = tensors
        self.packed: list[Packed] = []
        self.groups: dict[Group, list[Packed]] = {}
        self.size = 0
        for group in inventory.groups:
            self._add(group)
        self.routing = inventory.mixtures[0].routing if inventory.mixtures else None
        routed = [part for part in self.packed if part.experts]
        always = [part for part in self.packed if not part.experts]
        self.one_row = _traffic(always + routed * (self.routing.chosen if self.routing else 0))
        self.one_expert = _traffic(routed)
        for table in inventory.tables:
            self._add((table,))

    @property
    def formats(self) -> list[PanelFormat]:
        """The bulkiest first."""
        sizes: Counter[PanelFormat] = Counter()
        for part in self.packed:
            sizes[part.format] += part.size
        return [panels for panels, _ in sizes.most_common()]

    @property
    def type_names(self) -> str:
        """Such as "q4_0+q8_0"."""
        return "+".join(panels.type.name.lower() for panels in self.formats)

    def conversions(self) -> set[tuple[Type, Type]]:
        parts = self.packed
        return {(self.tensor_of(m).type, part.format.type) for part in parts for m in part.matrices}

    def tensor_of(self, matrix: Matrix) -> StoredTensor:
        """The first expert's stands for all."""
        return self.tensors[next(matrix.parts()).name]

    def _running_type(self, matrix: Matrix) -> Type:
        stored = self.tensor_of(matrix).type
        return running_type(stored, self._quantization, matrix.role, self.use != "target")

    def _add(self, group: Group) -> None:
        if group in self.groups:
            return
        self.groups[group] = []
        for kind, matrices in groupby(group, self._running_type):
            panels = panel_format(self.isa, kind, self.full_precision)
            self.packed.append(part := Packed(tuple(matrices), panels, self.size))
            self.groups[group].append(part)
            self.size += part.size


def _traffic(parts: list[Packed]) -> Traffic:
    """Of one expert, where there are several."""
    products = sum(part.outputs * part.inputs for part in parts)
    return Traffic(products, sum(part.panels * part.panel_bytes for part in parts))
