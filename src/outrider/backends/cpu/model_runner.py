"""A model on the CPU: recorded passes, with the weights and the memory that they run on."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from outrider.backends.cpu.adapters import CpuAdapters
from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.draw import draw
from outrider.backends.cpu.extra_recorder import ExtraRecorder
from outrider.backends.cpu.kernels.catalogue import has_int8_kv
from outrider.backends.cpu.kernels.kv_cache import kv_format
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.slot_copier import SlotCopier
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.cpu.tape import Tape
from outrider.backends.host_sampling import sample_on_host
from outrider.backends.model_runner import Capacity, ForwardPass, Slot
from outrider.backends.step import StepInput, StepOutput
from outrider.jit.thread_pool import Table, ThreadPool
from outrider.models.adapters import AdapterWeights
from outrider.models.inventory import Inventory
from outrider.models.ops import DRAFT_PASS_ROWS, Architecture, DraftHead, Target


class PackedHead(NamedTuple):
    architecture: DraftHead
    weights: PackedWeights


class CpuPass(ForwardPass):
    """A forward pass, recorded once as a table of kernel calls and replayed at each step.

    The first `own_calls` compute the logits. The rest extend the draft head's KV cache.
    """

    def __init__(
        self,
        pool: ThreadPool,
        architecture: Architecture,
        weights: PackedWeights,
        memory: StateMemory,
        capacity: Capacity,
        head: PackedHead | None = None,
    ) -> None:
        self.pool, self.plan, self.weights = pool, weights.plan, weights.data
        self.memory = memory
        vocab_size = architecture.vocab_size
        if head:  # whose own table may have less padding
            vocab_size = min(vocab_size, head.architecture.vocab_size)
        self._batch, tape = CpuBatchTables(capacity, vocab_size), Tape(pool.threads)
        self._ops = ops = ExtraRecorder(tape, weights, self._batch, memory)
        if capacity.has_adapters:
            row_sets = self._batch.rows, self._batch.outputs
            ops.adapters = CpuAdapters(architecture, weights.plan, *row_sets)
        self._adapters = ops.adapters
        if head:
            logits, states = cast(Target, architecture).forward_with_hidden_states(
                ops, head.architecture.aux_layers
            )
        else:
            logits = architecture.forward(ops)
        result, self.own_calls = ops.computed(logits), len(tape)
        if head:
            ops.weights, ops.adapters = head.weights, None
            head.architecture.draft_extend(ops, states)
        calls, self._logits = tape.finish(result)
        self.table = Table(pool, calls)

    def execute_model(self, step: StepInput) -> StepOutput:
        self._batch.fill(step.segments)
        if self._adapters:
            self._adapters.fill(step.segments)
        self._ops.touched[0] = 0
        self.pool.replay(self.table)
        outputs = sample_on_host(step, self._logits, partial(draw, self.pool.library))
        return StepOutput(outputs, int(self._ops.touched[0]) / max(self._ops.moe_layers, 1))


class CpuRunner(CpuPass):
    """A model with its KV cache. With a draft head, the architecture must be a `Target`."""

    def __init__(
        self,
        pool: ThreadPool,
        architecture: Architecture,
        weights: PackedWeights,
        capacity: Capacity,
        head: PackedHead | None = None,
    ) -> None:
        state = Inventory(architecture).state
        if head:
            head = head._replace(weights=replace(head.weights, kv_source=weights))
            state |= Inventory.of_head(head.architecture).state
        kv = kv_format(weights.plan.isa, weights.plan.full_precision, has_int8_kv(pool.library))
        # As in a segment, the window pages are by default numbered like the others.
        capacity = replace(capacity, window_pages=capacity.window_pages or capacity.pages)
        memory = StateMemory(kv, state, capacity)
        super().__init__(pool, architecture, weights, memory, capacity, head)
        drafting = replace(capacity, rows=DRAFT_PASS_ROWS, has_adapters=False)
        self.head = CpuPass(pool, *head, memory, drafting) if head else None
        self.matrices_digest = weights.digest
        self._slot_copier = SlotCopier(pool, memory, state)

    def add_adapter(self, weights: AdapterWeights) -> None:
        assert self._adapters
        self._adapters.add(weights)

    def copy_page(self, source: int, destination: int) -> None:
        self.memory.kept.copy_page(source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        self.memory.windowed.copy_page(source, destination)

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        self._slot_copier.copy(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        self.memory.kept.discard_pages(pages)
