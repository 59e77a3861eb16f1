"""One model on the CPU: a recorded pass, with the weights and the memory that it runs on."""

from collections.abc import Collection

from outrider.backends.cpu.batch_tables import BatchTables
from outrider.backends.cpu.kernels.catalogue import kv_format
from outrider.backends.cpu.kv_pool import KvPool
from outrider.backends.cpu.packing import WeightPlan
from outrider.backends.cpu.recorder import Recorder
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
        recorder = Recorder(plan, weights, self.kv_pool, self._batch, capacity, pool.threads)
        calls, self._logits = recorder.finish(architecture.forward(recorder))
        self.table = Table(pool, calls)
        self._rotations = list(recorder.rotations.values())

    def run(self, batch: Batch) -> FloatArray:
        self._batch.fill(batch)
        positions = max(segment.start + len(segment.tokens) for segment in batch)
        for rotations in self._rotations:
            rotations.cover(positions)
        self.pool.replay(self.table)
        return self._logits[: self._batch.outputs[0]]

    def copy_page(self, source: int, destination: int) -> None:
        self.kv_pool.copy_page(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        self.kv_pool.discard_pages(pages)
