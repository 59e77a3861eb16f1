"""The rows that a kernel works on, in *row groups*: neighbouring rows that use the same matrix.

A dense layer's batch is one group. In an MoE layer, each expert that any row chose has a group.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.jit.memory import Pointer
from outrider.jit.values import Value

# A table is a header, and then entries. Entry i names the group of row i, and describes group i.
_HEADER_WORDS, _ROWS, _RUNS = 2, 0, 1
_ENTRY_WORDS, _RUN_OF_ROW, _FIRST, _HEIGHT, _MATRIX = 4, 0, 1, 2, 3


class RowSet:
    """The memory of a table of groups. `count` and `row_groups` are views of its two counters."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.table = np.zeros(_HEADER_WORDS + capacity * _ENTRY_WORDS, np.int64)
        self.count, self.row_groups = self.table[_ROWS:], self.table[_RUNS:]

    def make_one_run(self, rows: int) -> None:
        self.table[_ROWS] = self.table[_HEADER_WORDS + _HEIGHT] = rows
        self.table[_RUNS] = rows > 0


class RowGroup(NamedTuple):
    first: Value
    height: Value
    matrix: Value


@dataclass(frozen=True)
class RowGroups:
    """A table of groups, as generated code reads and writes it."""

    table: Pointer

    @property
    def rows(self) -> Value:
        return self.table[_ROWS]

    def __getitem__(self, row_group: Value) -> RowGroup:
        entry = self._entry(row_group)
        return RowGroup(entry[_FIRST], entry[_HEIGHT], entry[_MATRIX])

    def __setitem__(self, index: Value, row_group: RowGroup) -> None:
        entry = self._entry(index)
        entry[_FIRST], entry[_HEIGHT], entry[_MATRIX] = row_group

    def of_row(self, row: Value) -> RowGroup:
        return self[self._entry(row)[_RUN_OF_ROW]]

    def assign(self, row: Value, row_group: Value) -> None:
        self._entry(row)[_RUN_OF_ROW] = row_group

    def set_counts(self, rows: Value, row_groups: Value) -> None:
        self.table[_ROWS], self.table[_RUNS] = rows, row_groups

    def _entry(self, index: Value) -> Pointer:
        return self.table + _HEADER_WORDS + index * _ENTRY_WORDS
