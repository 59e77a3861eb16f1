"""How fast this machine can run a model, and where a program's time has gone."""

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
_PARTS = {"matmul": "matmuls"} | dict.fromkeys(("store", "attend", "merge", "recur"), "attention")


class Gauges:
    """
    Attributes:
        weight_bytes: What a pass of one row reads.
        products_per_row: The multiplications in one row's matrix products.
    """

    def __init__(self, runner: CpuPass) -> None:
        self.weight_bytes = runner.plan.one_row.bytes
        self.products_per_row = runner.plan.one_row.products
        self._runner = runner
        self._seconds_per_tick = runner.pool.seconds_per_tick()
        ops = [kernel.partition("_")[0] for kernel in runner.table.kernels]
        own = [_PARTS.get(op, "small_ops") for op in ops[: runner.own_calls]]
        parts = np.array(own + ["drafting"] * (len(ops) - len(own)))
        self._calls_of = {str(part): parts == part for part in set(parts)}

    def bytes_read(self, experts_touched: float) -> float:
        """By a pass whose mean layer touches this many experts."""
        plan = self._runner.plan
        extra = experts_touched - plan.routing.chosen if plan.routing else 0
        return self.weight_bytes + extra * plan.one_expert.bytes

    def ticks(self) -> Ticks:
        """Each kernel call's time in all the program's passes so far. This is quick to take."""
        return self._runner.table.ticks()

    def seconds_by_part(self, ticks: Ticks) -> dict[str, float]:
        """Of "matmuls", "attention" and "small_ops", and of "drafting" if it feeds a head."""
        seconds = ticks * self._seconds_per_tick
        return {part: float(seconds @ calls) for part, calls in self._calls_of.items()}

    def read_seconds(self) -> float:
        """To read what a pass reads, on the same threads, and compute nothing.

        Prefetching helps on some processors and hinders on others, so the faster way counts.
        """
        work = Work(ONCE, self.weight_bytes // _READ_ITEM_BYTES, grain=4)
        sink, data = np.zeros(CACHE_LINE, np.uint8), self._runner.weights
        read = partial(self._time, "read_through", work, data=data, item_bytes=_READ_ITEM_BYTES)
        distances = 0, self._runner.plan.isa.tile.prefetch_bytes
        return min(read(ahead=distance, sink=sink) for distance in distances)

    def peak_products_per_second(self) -> float:
        """Of the int8 dot product that most of the weights use, with nothing to wait for."""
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
