"""Where each matrix will lie and in what type, known before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from outrider.api.config import Quantization
from outrider.backends.cpu.format_table import panel_format
from outrider.backends.cpu.formats import Int16Format, PanelFormat
from outrider.backends.weight_tally import FusedMatrix, Traffic, WeightTally, tensor_of
from outrider.jit.instruction_sets import InstructionSet
from outrider.models.inventory import Group, Inventory
from outrider.models.specs import Matrix
from outrider.system.arrays import round_up
from outrider.weights.blocks import BLOCK
from outrider.weights.quantization import FLOAT_TYPES, Use, running_type
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType


@dataclass(frozen=True)
class PackedMatrix(FusedMatrix):
    """A fused matrix as panels. Each of its matrices is padded with zeros to whole blocks."""

    format: PanelFormat
    offset: int

    @property
    def outputs(self) -> int:
        return sum(round_up(matrix.outputs, BLOCK) for matrix in self.matrices)

    @property
    def inputs(self) -> int:
        return round_up(self.matrices[0].inputs, BLOCK)

    @property
    def panels(self) -> int:
        return self.outputs // self.format.isa.lanes

    @property
    def panel_bytes(self) -> int:
        return int(self.format.panel_bytes(self.inputs))

    @property
    def one_expert(self) -> Traffic:
        return Traffic(self.outputs * self.inputs, self.panels * self.panel_bytes)


class CpuWeightPlan(WeightTally):
    """The layout of a model's packed weights.

    Attributes:
        packed: Every part, in the order of memory, which is the order in which a pass reads them.
        groups: The parts of each group, which are several if its matrices differ in type.

    With `int16`, which is for encoders, the matmuls' floats become 16-bit integers.
    """

    def __init__(
        self,
        isa: InstructionSet,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        quantization: Quantization | None,
        use: Use = "target",
        int16: bool = False,
    ) -> None:
        def type_of(matrix: Matrix) -> WeightType:
            stored = tensor_of(matrix, tensors).type
            if int16 and stored == WeightType.F32 and matrix.role != "sensitive":
                return WeightType.F16
            return running_type(stored, quantization, matrix.role, drafting=use != "target")

        self.isa = isa
        self.full_precision = quantization == "none"
        self.has_logits = any(group[0].role == "output" for group in inventory.groups)
        self.packed: list[PackedMatrix] = []
        self.groups: dict[Group, list[PackedMatrix]] = {group: [] for group in inventory.all_groups}
        offset = 0
        for group, parts in self.groups.items():
            in_floats = all(type_of(matrix) in FLOAT_TYPES for matrix in group)
            as_integers = int16 and in_floats and group[0] not in inventory.tables
            for kind, matrices in (
                [(WeightType.F16, group)] if as_integers else groupby(group, type_of)
            ):
                panels = Int16Format.of(isa) if as_integers else self.format_of(kind)
                part = PackedMatrix(tuple(matrices), kind, panels, offset)
                parts.append(part)
                self.packed.append(part)
                offset += part.size
        super().__init__(inventory, tensors, self.groups, use)

    @property
    def type_names(self) -> str:
        has_int16 = any(isinstance(part.format, Int16Format) for part in self.packed)
        return "int16+" * has_int16 + super().type_names

    def format_of(self, kind: WeightType) -> PanelFormat:
        return panel_format(self.isa, kind, self.full_precision)
