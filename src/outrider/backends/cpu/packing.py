"""Turns a checkpoint's matrices into panels, a slab at a time, and maps them from the cache."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Type

from outrider.backends.cpu.formats import LAYOUT_VERSION, PanelFormat, panel_format
from outrider.core.arrays import ByteArray, ceil_div, round_up
from outrider.core.config import Quantization
from outrider.core.disk_cache import cached
from outrider.core.errors import starting_threads
from outrider.core.inventory import Group, Inventory
from outrider.core.ops import Matrix
from outrider.core.progress import stage
from outrider.jit.instruction_sets import InstructionSet
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import BLOCK, common_type, convert, drafting_type, running_type
from outrider.weights.tensor import StoredTensor

# Small enough for a slab's float temporaries to stay in the processor's cache.
_SLAB_WEIGHTS = 1 << 18


@dataclass(frozen=True)
class PackedGroup:
    """Matrices that share their input, end to end. Each is padded with zeros to whole blocks."""

    format: PanelFormat
    offset: int
    outputs: int
    blocks: int

    @property
    def panels(self) -> int:
        return self.outputs // self.format.isa.lanes

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.format.block_bytes

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes


class WeightPlan:
    """Where each matrix will lie and in what type, known before any weight is read."""

    def __init__(
        self,
        isa: InstructionSet,
        inventory: Inventory,
        tensors: Mapping[str, StoredTensor],
        quantization: Quantization | None,
        drafting: bool = False,
    ) -> None:
        self.isa = isa
        self.full_precision = quantization == "none"
        self._quantization = quantization
        self.drafting = drafting
        self.tensors = tensors
        self.groups: dict[Group, PackedGroup] = {}
        self.size = 0
        for group in inventory.groups:
            self._add(group)
        # A pass reads everything up to here, front to back, but only a few rows of a table.
        self.streamed_size = self.size
        self.streamed_groups = list(self.groups.values())
        for table in inventory.tables:
            self._add((table,))

    def _running_type(self, matrix: Matrix) -> Type:
        stored = self.tensors[matrix.name].type
        if self.drafting and not self.full_precision:
            return drafting_type(stored)
        return running_type(stored, self._quantization, matrix.is_output_head)

    def _add(self, group: Group) -> None:
        if group in self.groups:
            return
        types = [self._running_type(matrix) for matrix in group]
        outputs = sum(round_up(matrix.outputs, BLOCK) for matrix in group)
        panels = panel_format(self.isa, common_type(types), self.full_precision)
        packed = PackedGroup(panels, self.size, outputs, ceil_div(group[0].inputs, BLOCK))
        self.groups[group] = packed
        self.size += packed.size

    @property
    def formats(self) -> list[PanelFormat]:
        """The bulkiest first."""
        sizes: Counter[PanelFormat] = Counter()
        for packed in self.groups.values():
            sizes[packed.format] += packed.size
        return [panels for panels, _ in sizes.most_common()]

    @property
    def type_names(self) -> str:
        """Such as "q4_0+q8_0"."""
        return "+".join(panels.type.name.lower() for panels in self.formats)

    def pack(self, threads: int, advance: Callable[[int], None]) -> Iterator[bytes]:
        with ThreadPoolExecutor(threads) as executor:
            for group, packed in self.groups.items():
                for matrix in group:
                    height = round_up(max(1, _SLAB_WEIGHTS // matrix.inputs), BLOCK)
                    pack = partial(_pack_slab, self.tensors[matrix.name], packed.format, height)
                    with starting_threads():
                        slabs = executor.map(pack, range(0, matrix.outputs, height))
                    for slab in slabs:
                        advance(len(slab))
                        yield slab


def load_packed(plan: WeightPlan, checkpoint: Checkpoint, threads: int) -> ByteArray:
    def produce() -> Iterator[bytes]:
        with stage(f"Packing {checkpoint.name} as {plan.type_names}", plan.size) as advance:
            yield from plan.pack(threads, advance)

    source = xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))
    use = "-float" if plan.full_precision else "-draft" if plan.drafting else ""
    name = f"weights/{source}-{plan.type_names}{use}-{plan.isa.name}.bin"
    contents = [
        (matrix, plan.tensors[matrix.name].interleaved_head_size, packed.format.name)
        for group, packed in plan.groups.items()
        for matrix in group
    ]
    layout = LAYOUT_VERSION, plan.isa.lanes, plan.isa.dots
    stamp = repr((layout, checkpoint.stamp(), contents))
    return np.frombuffer(cached(name, stamp, produce), np.uint8)


def _pack_slab(tensor: StoredTensor, panels: PanelFormat, height: int, first: int) -> bytes:
    outputs, inputs = tensor.shape
    rows = tensor.rows(first, min(first + height, outputs))
    # Only float rows can end inside a block, and zero bytes are zero in every type.
    missing_bytes = -inputs % BLOCK * tensor.row_bytes // inputs
    if missing_bytes or len(rows) % BLOCK:
        rows = np.pad(rows, ((0, -len(rows) % BLOCK), (0, missing_bytes)))
    rows = convert(rows, tensor.type, panels.type)
    tensor.require_finite(panels.magnitudes(rows))
    return panels.pack(rows)
