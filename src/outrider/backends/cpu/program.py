"""One model on the CPU: a recorded pass, with the weights and the memory that it runs on."""

from collections.abc import Collection

from outrider.backends.cpu.attention_calls import AttentionCalls
from outrider.backends.cpu.batch_tables import BatchTables
from outrider.backends.cpu.kernels.catalogue import kv_format
from outrider.backends.cpu.kv_pool import KvPool
from outrider.backends.cpu.recorder import Recorder
from outrider.backends.cpu.routing_calls import RoutingCalls
from outrider.backends.cpu.tape import Tape
from outrider.backends.cpu.weight_plan import WeightPlan
from outrider.core.arrays import ByteArray, FloatArray
from outrider.core.backend import Capacity
from outrider.core.batch import Batch
from outrider.core.inventory import Inventory
from outrider.core.ops import Architecture
from outrider.jit.thread_pool import Table, ThreadPool


class CpuProgram:
    def __init__(
        self,
        pool: ThreadPool,
        architecture: Architecture,
        plan: WeightPlan,
        weights: ByteArray,
        capacity: Capacity,
    ) -> None:
        self.plan = plan
        self.pool = pool
        self.weights = weights
        kv = kv_format(plan.isa, plan.full_precision)
        self.kv_pool = KvPool(kv, Inventory(architecture).attention, capacity.pages)
        self._batch = BatchTables(capacity, architecture.vocab_size)
        tape = Tape(pool.threads)
        self._attention = AttentionCalls(tape, self._batch, self.kv_pool, capacity.positions)
        self._routing = RoutingCalls(tape)
        recorder = Recorder(tape, plan, weights, self._batch, self._attention, self._routing)
        calls, self._logits = tape.finish(recorder.computed(architecture.forward(recorder)))
        self.table = Table(pool, calls)

    def run(self, batch: Batch) -> FloatArray:
        self._batch.fill(batch)
        self._attention.cover(max(segment.start + len(segment.tokens) for segment in batch))
        self._routing.touched[0] = 0
        self.pool.replay(self.table)
        return self._logits[: self._batch.outputs.count[0]]

    def experts_touched(self) -> float:
        return int(self._routing.touched[0]) / max(self._routing.layers, 1)

    def copy_page(self, source: int, destination: int) -> None:
        self.kv_pool.copy_page(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        self.kv_pool.discard_pages(pages)
