"""A CPU model's LoRA adapters: their packed weights, and which of a batch's rows use them.

The recorded calls name no adapter. They find a row's through its span, so one can be added at any
time, and a batch without any runs no item.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.api.adapters import AdapterScales
from outrider.backends.cpu.kernels.lora import PARTS, RANKS, AdapterSpan, Pair
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.backends.cpu.tape import Rows, Tape
from outrider.backends.cpu.weight_plan import CpuWeightPlan
from outrider.backends.step import Batch
from outrider.jit.thread_pool import Work
from outrider.models.adapters import AdapterWeights, adaptable_matrices
from outrider.models.inventory import Group
from outrider.models.ops import Architecture
from outrider.system.arrays import FloatArray, advise, ceil_div, lazy_floats, reserve, round_up
from outrider.weights.blocks import BLOCK


@dataclass(frozen=True)
class _Packed:
    pairs: NDArray[np.int64]
    arrays: Sequence[NDArray[Any]]  # Keeps alive what the pairs have the addresses of.


class _Spans:
    """The spans of one set of rows. `rows` counts all those rows if there is any span, or is 0."""

    def __init__(self, capacity: int) -> None:
        self.table = np.zeros((capacity, len(AdapterSpan)), np.int64)
        self.count, self.rows = np.zeros((2, 1), np.int64)

    def fill(
        self, runs: Sequence[tuple[AdapterScales, int]], uses: dict[AdapterScales, NDArray[Any]]
    ) -> None:
        row = count = 0
        for scales, neighbours in groupby(runs, key=lambda run: run[0]):
            height = sum(rows for _, rows in neighbours)
            if scales and height:
                self.table[count] = row, height, uses[scales].ctypes.data, len(scales)
                count += 1
            row += height
        self.count[0], self.rows[0] = count, row if count else 0


class CpuAdapters:
    def __init__(
        self, architecture: Architecture, plan: CpuWeightPlan, rows: RowSet, outputs: RowSet
    ) -> None:
        self._numbers = {matrix: n for n, matrix in enumerate(adaptable_matrices(architecture))}
        # The matrices of one matmul need hidden rows of their own. Later matmuls use them again.
        self._places = {matrix: at for group in plan.groups for at, matrix in enumerate(group)}
        self._lanes, self._bits = plan.isa.lanes, 32 if plan.full_precision else 16
        self._capacity = rows.capacity
        self._spans = {each: _Spans(each.capacity) for each in (rows, outputs)}
        self._packed: list[_Packed] = []
        self._uses: dict[AdapterScales, NDArray[np.int64]] = {}

    def add(self, weights: AdapterWeights) -> None:
        pairs = np.zeros((len(self._numbers), len(Pair)), np.int64)
        most = round_up(max(len(each.a) for each in weights.values()), RANKS)
        hidden = lazy_floats(max(self._places.values()) + 1, self._capacity * most)
        flat, offset = [], 0
        for matrix in filter(weights.__contains__, self._numbers):
            a, a_unit = self._narrowed(weights[matrix].a, RANKS, BLOCK)
            b, b_unit = self._narrowed(weights[matrix].b, BLOCK, RANKS)
            rank, own = len(a), hidden[self._places[matrix]].ctypes.data
            flat.append(a.reshape(rank // RANKS, RANKS, -1, self._lanes).swapaxes(1, 2).ravel())
            flat.append(b.reshape(-1, BLOCK, rank).swapaxes(1, 2).ravel())
            unit = _bits_of(a_unit * b_unit)
            pairs[self._numbers[matrix]] = offset, offset + a.nbytes, rank, own, unit
            offset += a.nbytes + b.nbytes
        # One aligned run on huge pages, since many small arrays would each miss the TLB.
        advise(memory := reserve(offset), "MADV_HUGEPAGE")
        numbers = np.concatenate(flat, out=np.frombuffer(memory, flat[0].dtype))
        pairs[:, [Pair.A, Pair.B]] += numbers.ctypes.data
        self._packed.append(_Packed(pairs, [hidden, numbers]))

    def fill(self, batch: Batch) -> None:
        self._uses = {
            scales: np.array(
                [(self._packed[id_].pairs.ctypes.data, _bits_of(scale)) for id_, scale in scales],
                np.int64,
            )
            for scales in {segment.adapters for segment in batch}
        }
        rows, outputs = self._spans.values()
        rows.fill([(each.adapters, len(each.tokens)) for each in batch], self._uses)
        outputs.fill([(each.adapters, each.outputs) for each in batch], self._uses)

    def rows_if_adapted(self, row_set: RowSet) -> NDArray[np.int64]:
        """Return a counter for work on all these rows that only adapters need."""
        return self._spans[row_set].rows

    def record(self, tape: Tape, x: Rows, group: Group, results: Sequence[Rows]) -> None:
        """Record the calls that add the adapters' part to a matmul's `results`."""
        spans = self._spans[x.row_set]
        sites = [
            (self._numbers[matrix], own.offset - results[0].offset, ceil_div(own.width, BLOCK))
            for matrix, own in zip(group, results, strict=True)
        ]
        record = partial(
            tape.record, spans=spans.table, sites=np.array(sites, np.int64), site_count=len(group)
        )
        work = Work(spans.count, len(group) * PARTS)
        record(f"lora_shrink_f{self._bits}", work, x=x, width=round_up(x.width, BLOCK))
        record(f"lora_expand_f{self._bits}", work, out=results[0])

    def _narrowed(self, matrix: FloatArray, height: int, width: int) -> tuple[NDArray[Any], float]:
        """Pad a matrix to multiples of these sizes, and return it with a unit to multiply it by.

        B's numbers are often too small for half floats, so a power of two is taken out of them.
        """
        exponent = math.frexp(np.abs(matrix).max())[1]
        rows, columns = matrix.shape
        padded = np.zeros((round_up(rows, height), round_up(columns, width)), f"f{self._bits // 8}")
        padded[:rows, :columns] = np.ldexp(matrix, -exponent)
        return padded, 2.0**exponent


def _bits_of(number: float) -> int:
    with np.errstate(over="ignore"):  # Infinite logits fail the request that asks for them.
        return int(np.float32(number).view(np.int32))
