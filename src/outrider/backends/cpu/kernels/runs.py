"""The rows that a kernel works on, in *runs*: neighbouring rows that use the same matrix.

A dense layer's batch is one run. In an MoE layer, each expert that any row chose has a run.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.jit.memory import Pointer
from outrider.jit.values import Value

# A table is a header, and then entries. Entry i names the run of row i, and describes run i.
_HEADER_WORDS, _ROWS, _RUNS = 2, 0, 1
_ENTRY_WORDS, _RUN_OF_ROW, _FIRST, _HEIGHT, _MATRIX = 4, 0, 1, 2, 3


class RowSet:
    """The memory of a table of runs. `count` and `runs` are views of its two counters."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.table = np.zeros(_HEADER_WORDS + capacity * _ENTRY_WORDS, np.int64)
        self.count, self.runs = self.table[_ROWS:], self.table[_RUNS:]

    def make_one_run(self, rows: int) -> None:
        self.table[_ROWS] = self.table[_HEADER_WORDS + _HEIGHT] = rows
        self.table[_RUNS] = rows > 0


class ExpertRun(NamedTuple):
    first: Value
    height: Value
    matrix: Value


@dataclass(frozen=True)
class Runs:
    """A table of runs, as generated code reads and writes it."""

    table: Pointer

    @property
    def rows(self) -> Value:
        return self.table[_ROWS]

    def __getitem__(self, run: Value) -> ExpertRun:
        entry = self._entry(run)
        return ExpertRun(entry[_FIRST], entry[_HEIGHT], entry[_MATRIX])

    def __setitem__(self, index: Value, run: ExpertRun) -> None:
        entry = self._entry(index)
        entry[_FIRST], entry[_HEIGHT], entry[_MATRIX] = run

    def of_row(self, row: Value) -> ExpertRun:
        return self[self._entry(row)[_RUN_OF_ROW]]

    def assign(self, row: Value, run: Value) -> None:
        self._entry(row)[_RUN_OF_ROW] = run

    def set_counts(self, rows: Value, runs: Value) -> None:
        self.table[_ROWS], self.table[_RUNS] = rows, runs

    def _entry(self, index: Value) -> Pointer:
        return self.table + _HEADER_WORDS + index * _ENTRY_WORDS
