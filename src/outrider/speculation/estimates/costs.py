"""What a pass of a model costs, by its rows, its context and the experts that it touches."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

MAX_ROWS = 256
# Tiles and padding end at counts like these, so the next row may cost a whole stair more.
ROUND_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, MAX_ROWS)
ALL_ROWS = np.arange(1, MAX_ROWS + 1)
_ROWS_FOR_THE_LAST_SLOPE = 64


class Load(NamedTuple):
    """The size of a forward pass, as far as its cost depends on it.

    `context` adds up the sequences' lengths, and `attended` the positions that each row attends to.
    `experts` is how many the mean MoE layer used, once the pass has run.
    """

    rows: int
    context: int
    attended: int
    experts: float = 0.0

    @classmethod
    def of(cls, sequences: Iterable[tuple[int, int]]) -> "Load":
        """Add up a batch from each sequence's rows, and its length once they have run."""
        rows = context = attended = 0
        for count, length in sequences:
            rows += count
            context += length
            attended += count * max(length - count // 2, count // 2)
        return cls(rows, context, attended)


ONE_ROW = Load(1, 0, 0)


class Costs:
    """A fixed table: seconds by rows, linear between and beyond its points.

    Attributes:
        slowdown: How much longer than in the table everything takes on the machine just now.
    """

    def __init__(self, table: Mapping[int, float]) -> None:
        self.slowdown = 1.0
        self._per_context = self._per_attended = 0.0
        self._set_table(interpolated(table, ALL_ROWS))
        rise = self._by_rows[-1] - self._by_rows[-1 - _ROWS_FOR_THE_LAST_SLOPE]
        self._per_further_row = rise / _ROWS_FOR_THE_LAST_SLOPE

    @property
    def per_context(self) -> float:
        return self.slowdown * self._per_context

    @property
    def per_attended(self) -> float:
        return self.slowdown * self._per_attended

    def of_rows(self, rows: int) -> float:
        """Return the seconds for a pass of this many rows, without any context."""
        if rows < len(self._by_rows):
            return self.slowdown * self._by_rows[rows]
        return self.slowdown * (self._by_rows[-1] + (rows - MAX_ROWS) * self._per_further_row)

    def seconds(self, load: Load) -> float:
        attention = self._per_context * load.context + self._per_attended * load.attended
        return self.of_rows(load.rows) + self.slowdown * attention

    # A fixed table ignores what the next three methods tell it.

    def observe_target(self, load: Load, seconds: float) -> None:
        """Learn from the time of a pass of the target, which also shows the machine's slowdown."""

    def observe_drafter(self, load: Load, seconds: float) -> None:
        """Learn from the time of a drafter's pass."""

    def note_slowdown(self, slowdown: float) -> None:
        """Take over the slowdown that the target has found. Call this after each of its passes."""

    def _set_table(self, seconds: Floats) -> None:
        """Take the seconds for each count in `ALL_ROWS`."""
        self._by_rows: list[float] = [0.0, *seconds.tolist()]


def interpolated(table: Mapping[int, float], at: ArrayLike) -> Floats:
    rows, seconds = np.array(sorted(table.items()), np.float64).T
    upper = np.clip(rows.searchsorted(at), 1, len(rows) - 1)
    slope = np.diff(seconds)[upper - 1] / np.diff(rows)[upper - 1]
    line = seconds[upper] + (at - rows[upper]) * slope
    # Below the first point a steep line would reach zero, but fewer rows never cost less each.
    return np.asarray(np.maximum(line, seconds[0] * np.minimum(at / rows[0], 1)))
