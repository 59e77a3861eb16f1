"""Plans and loads models on the CPU. A target and its drafters share one pool of threads."""

import copy
from collections.abc import Mapping, Sequence
from typing import cast

from outrider.api.config import Config
from outrider.backends.cpu.encoder_lane import EncoderLane
from outrider.backends.cpu.kernels.kv_cache import kv_format
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.model_runner import CpuRunner, PackedHead
from outrider.backends.cpu.packed_weights import PackedWeights, load_packed
from outrider.backends.cpu.set_trial import best_instruction_set
from outrider.backends.cpu.state_memory import state_bytes
from outrider.backends.cpu.weight_plan import CpuWeightPlan
from outrider.backends.interface import ModelPlan, StepRows, inventory_of
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import longest_reach
from outrider.jit import instruction_sets
from outrider.jit.compiler import Library
from outrider.jit.thread_pool import ThreadPool
from outrider.models.ops import Architecture, DraftHead
from outrider.models.pooling.encoder import Encoder
from outrider.system.machine import processor_name, usable_cores
from outrider.system.topology import NumaNode, fast_cores, numa_nodes
from outrider.system.turns import Turns
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor


class CpuPlatform:
    def __init__(self, config: Config) -> None:
        self._config, named = config, config.instruction_set
        self._isa = instruction_sets.choose(named) if named else best_instruction_set()
        self._int8_kv = config.kv_cache_dtype == "int8"

    def plan(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        tensors: Mapping[str, StoredTensor],
        use: Use,
    ) -> ModelPlan:
        isa, inventory = self._isa, inventory_of(architecture, use)
        usual = "none" if self._config.dtype == "float32" else checkpoint.default_quantization
        if (is_encoder := isinstance(architecture, Encoder)) and usual != "none":
            usual = None  # Eight bits would move its vectors, and change the order of close scores.
        quantization = self._config.quantization or usual
        int16 = is_encoder and isa.multiplies_pairs and not quantization
        weights = CpuWeightPlan(isa, inventory, tensors, quantization, use, int16)
        kv = kv_format(isa, weights.full_precision, self._int8_kv)
        return ModelPlan(
            architecture=architecture,
            checkpoint=checkpoint,
            weights=weights,
            state_bytes=state_bytes(kv, inventory.state),
            reach=longest_reach(inventory.state),
            runs_on=isa.name,
            arithmetic=f"cpu-{isa.name}-{weights.type_names}-{kv.name}{'-kv8' * kv.int8}",
        )

    def device_memory(self) -> None:
        return None

    def step_rows(self) -> StepRows:
        return StepRows()

    def pass_bytes(self, plan: ModelPlan, rows: int, head: ModelPlan | None = None) -> int:
        return max(rows - self.step_rows().most, 0) * plan.weights.row_bytes

    def start(self) -> "CpuBackend":
        library = load_library(self._isa, self._int8_kv)
        threads, nodes = self._config.threads or usable_cores(), numa_nodes()
        # Threads that fit in one node are left to Linux, which may have other servers to place.
        spans_nodes = threads * len(nodes) > fast_cores()
        return CpuBackend(library, threads, nodes if spans_nodes else ())


class CpuBackend:
    def __init__(self, library: Library, threads: int, nodes: Sequence[NumaNode] = ()) -> None:
        self.pool, self.turns = ThreadPool(library, threads, nodes), Turns()
        self.summary = f"CPU       instruction set {library.isa.name}, threads {threads}"
        self.setup = f"{library.digest} {processor_name()} {threads}"

    def load(self, plan: ModelPlan, capacity: Capacity, head: ModelPlan | None = None) -> CpuRunner:
        weights, attached = self._packed(plan), None
        if head:
            attached = PackedHead(cast(DraftHead, head.architecture), self._packed(head))
        return CpuRunner(self.pool, plan.architecture, weights, capacity, attached)

    def with_kv_cache(self, int8: bool) -> "CpuBackend":
        """Return this back end with the kernels for a KV cache's type, on the same threads.

        Close only the original.
        """
        twin = copy.copy(self)
        twin.pool = copy.copy(self.pool)
        twin.pool.library = library = load_library(self.pool.library.isa, int8)
        twin.setup = self.setup.replace(self.pool.library.digest, library.digest)
        return twin

    def load_encoder(self, plan: ModelPlan, lanes: Sequence[int], rows: int) -> list[EncoderLane]:
        """Load an encoder, with a lane for each of these numbers of tokens."""
        encoder, weights = cast(Encoder, plan.architecture), self._packed(plan)
        return [EncoderLane(self.pool, encoder, weights, tokens, rows) for tokens in lanes]

    def close(self) -> None:
        self.pool.close()

    def _packed(self, plan: ModelPlan) -> PackedWeights:
        packed = load_packed(cast(CpuWeightPlan, plan.weights), plan.checkpoint, self.pool.threads)
        for part in packed.plan.packed:
            self.pool.place(packed.data[part.offset : part.offset + part.size])
        return packed
