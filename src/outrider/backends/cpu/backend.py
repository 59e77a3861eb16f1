"""The CPU back end's front door. A target and its drafters share one, and so its threads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import xxhash

from outrider.backends.cpu.kernels.catalogue import kv_format
from outrider.backends.cpu.kv_pool import page_bytes
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.packing import load_packed
from outrider.backends.cpu.program import CpuProgram, PackedHead
from outrider.backends.cpu.weight_plan import WeightPlan
from outrider.core.arrays import FloatArray
from outrider.core.backend import Capacity
from outrider.core.config import Quantization
from outrider.core.inventory import Inventory
from outrider.core.ops import Architecture, Head
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.thread_pool import ThreadPool
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class ModelPlan:
    """How a model would run, and the memory that it would take."""

    architecture: Architecture
    checkpoint: Checkpoint
    weights: WeightPlan
    page_bytes: int

    def fingerprint(self) -> str:
        """Names all that decides the logits, apart from the release."""
        model = f"{self.checkpoint.content_digest} {self.architecture!r}"
        kv = kv_format(self.weights.isa, self.weights.full_precision).name
        parts = "cpu", self.weights.isa.name, self.weights.type_names, kv
        return "-".join([*parts, xxhash.xxh32_hexdigest(ascii(model).encode())])


def plan_model(
    isa: InstructionSet,
    architecture: Architecture,
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    quantization: Quantization | None,
    use: Use,
) -> ModelPlan:
    quantization = quantization or checkpoint.default_quantization
    if use == "head":
        inventory = Inventory.of_head(cast(Head, architecture))
    else:
        inventory = Inventory(architecture)
    weights = WeightPlan(isa, inventory, tensors, quantization, use)
    page = page_bytes(kv_format(isa, weights.full_precision), inventory.state)
    return ModelPlan(architecture, checkpoint, weights, page)


class CpuBackend:
    def __init__(self, library: Library, threads: int) -> None:
        self.pool = ThreadPool(library, threads)

    def load(
        self, plan: ModelPlan, capacity: Capacity, head: ModelPlan | None = None
    ) -> CpuProgram:
        weights = self._packed(plan)
        attached = PackedHead(cast(Head, head.architecture), self._packed(head)) if head else None
        return CpuProgram(self.pool, plan.architecture, weights, capacity, attached)

    def draw(self, logits: FloatArray, temperature: float, floor: float, key: int) -> int:
        library = self.pool.library
        if len(logits) < library.isa.lanes:
            logits = np.pad(logits, (0, library.isa.lanes), constant_values=-np.inf)
        token = np.zeros(1, np.int64)
        library.call(
            "draw",
            logits=np.ascontiguousarray(logits, np.float32),
            count=len(logits),
            temperature=temperature,
            floor=floor,
            key_low=key & 0xFFFFFFFF,
            key_high=key >> 32,
            out=token,
        )
        return int(token[0])

    def close(self) -> None:
        self.pool.close()

    def _packed(self, plan: ModelPlan) -> PackedWeights:
        data = load_packed(plan.weights, plan.checkpoint, self.pool.threads)
        return PackedWeights(plan.weights, data)
