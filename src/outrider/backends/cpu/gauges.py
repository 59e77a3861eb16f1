"""Profiles a forward pass, and measures the machine's memory bandwidth and peak arithmetic."""

import time
from functools import partial

import numpy as np

from outrider.backends.cpu.formats import BlockFormat
from outrider.backends.cpu.kernels.limits import MULTIPLIED_VECTORS
from outrider.backends.cpu.model_runner import CpuPass
from outrider.jit.kernel import Argument
from outrider.jit.memory import CACHE_LINE
from outrider.jit.thread_pool import ONCE, KernelCall, Table, Ticks, Work
from outrider.system.arrays import reserve

_READ_ITEM_BYTES = 4096
# A few milliseconds of work.
_MULTIPLY_ITEMS_PER_THREAD = 1 << 20
_ATTENTION_KERNELS = (
    *("store_kv", "attend", "merge_splits", "store_inputs", "gated_delta_rule"),
    *("pool_keys", "score_pools", "select_pools"),
)


class Gauges:
    """Measures one model's forward pass on its own threads.

    Attributes:
        weight_bytes: What a pass of one row reads.
        multiply_adds_per_row: The multiply-adds in one row's matmuls.
    """

    def __init__(self, runner: CpuPass) -> None:
        self.weight_bytes = runner.plan.one_row.bytes
        self.multiply_adds_per_row = runner.plan.one_row.products
        self._runner = runner
        self._seconds_per_tick = runner.pool.seconds_per_tick()
        parts = np.array([_part_of(kernel) for kernel in runner.table.kernels], object)
        parts[runner.own_calls :] = "drafting"
        self._calls_of = {part: parts == part for part in set(parts)}

    def bytes_read(self, experts_touched: float) -> float:
        """Return the weight bytes that a pass reads if each MoE layer runs this many experts."""
        plan = self._runner.plan
        extra = experts_touched - plan.routing.chosen if plan.routing else 0
        return self.weight_bytes + extra * plan.one_expert.bytes

    def ticks(self) -> Ticks:
        """Return each kernel call's time in all passes so far. This is quick to take."""
        return self._runner.table.ticks()

    def seconds_by_part(self, ticks: Ticks) -> dict[str, float]:
        """Add up the time in "matmuls", "attention", "small_ops" and, with a head, "drafting"."""
        seconds = ticks * self._seconds_per_tick
        return {part: float(seconds @ calls) for part, calls in self._calls_of.items()}

    def read_seconds(self) -> float:
        """Time a read of the weights that a pass reads, with no arithmetic.

        Prefetching helps on some processors and hinders on others, so the faster way counts.
        """
        work = Work(ONCE, self.weight_bytes // _READ_ITEM_BYTES, grain=4)
        sink, data = np.zeros(CACHE_LINE, np.uint8), self._runner.weights
        read = partial(self._time, "read_through", work, data=data, item_bytes=_READ_ITEM_BYTES)
        distances = 0, self._runner.plan.isa.tile.prefetch_bytes
        return min(read(ahead=distance, sink=sink) for distance in distances)

    def peak_products_per_second(self) -> float:
        """Measure the multiply-adds a second of the model's main int8 dot product, from cache."""
        plan = self._runner.plan
        isa, panels = plan.isa, plan.format_of(plan.types[0])
        bits = panels.dot_bits if isinstance(panels, BlockFormat) else 8
        items = _MULTIPLY_ITEMS_PER_THREAD * self._runner.pool.threads
        zeros = np.frombuffer(reserve(MULTIPLIED_VECTORS * 4 * isa.lanes), np.uint8)
        seconds = self._time(f"multiply_only_q{bits}", Work(ONCE, items, grain=4096), data=zeros)
        return items * isa.tile.rows * 4 * isa.lanes / seconds

    def _time(self, kernel: str, work: Work, **arguments: Argument) -> float:
        table = Table(self._runner.pool, [KernelCall(kernel, work, arguments)])
        started = time.perf_counter()
        self._runner.pool.replay(table)
        return time.perf_counter() - started


def _part_of(kernel: str) -> str:
    if kernel.startswith("matmul"):
        return "matmuls"
    return "attention" if kernel.startswith(_ATTENTION_KERNELS) else "small_ops"
