"""One model on the CPU: a recorded pass, with the weights and the memory that it runs on."""

from collections.abc import Collection

import numpy as np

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
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work

_READ_ITEM_BYTES = 4096


class CpuProgram:
    def __init__(
        self,
        pool: ThreadPool,
        architecture: Architecture,
        plan: WeightPlan,
        weights: ByteArray,
        capacity: Capacity,
        full_precision: bool,
    ) -> None:
        self.plan = plan
        self._pool = pool
        self._weights = weights
        kv = kv_format(plan.isa, full_precision)
        self.kv_pool = KvPool(kv, Inventory(architecture).attention, capacity.pages)
        self._batch = BatchTables(capacity, architecture.vocab_size, plan.isa.attention_rows)
        recorder = Recorder(
            plan, weights, self.kv_pool, self._batch, capacity, pool.threads, full_precision
        )
        calls, self._logits = recorder.finish(architecture.forward(recorder))
        self._table = Table(pool.library, calls)
        self._rotations = list(recorder.rotations.values())

    def run(self, batch: Batch) -> FloatArray:
        self._batch.fill(batch)
        positions = max(segment.start + len(segment.tokens) for segment in batch)
        for rotations in self._rotations:
            rotations.cover(positions)
        self._pool.replay(self._table)
        return self._logits[: self._batch.outputs[0]]

    def discard_pages(self, pages: Collection[int]) -> None:
        self.kv_pool.discard_pages(pages)

    def read_weights(self) -> None:
        """Only read what a pass reads, on the same threads: no pass can be faster."""
        work = Work(ONCE, self.plan.streamed_size // _READ_ITEM_BYTES, grain=4)
        sink = np.zeros(1, np.int64)
        call = KernelCall(
            "read_through",
            work,
            {"data": self._weights, "item_bytes": _READ_ITEM_BYTES, "sink": sink},
        )
        self._pool.replay(Table(self._pool.library, [call]))
