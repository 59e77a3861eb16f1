"""The table by which kernels turn queries and keys to their positions."""

import numpy as np

from outrider.backends.angles import angles_of
from outrider.backends.model_runner import Capacity
from outrider.models.ops import Rope
from outrider.system.arrays import lazy_floats, round_up

_POSITIONS_PER_FILL = 256


class RopeTables:
    """Each position's cosines and sines, filled in fixed stretches as sequences reach them.

    The rows for short sequences come first.
    """

    def __init__(self, rotation: Rope, capacity: Capacity) -> None:
        self._rotation, self._short_rows = rotation, capacity.short_context
        self._filled = 0
        # A spare stretch, because kernels load whole vectors and may read past a row's end.
        rows = round_up(self._short_rows + capacity.positions, _POSITIONS_PER_FILL)
        self.table = lazy_floats(rows + _POSITIONS_PER_FILL, 2 * len(rotation.frequencies))

    def cover(self, rows: int) -> None:
        while self._filled < rows:
            stop = self._filled + _POSITIONS_PER_FILL
            angles = angles_of(self._rotation, np.arange(self._filled, stop), self._short_rows)
            waves = np.hstack([np.cos(angles), np.sin(angles)])
            self.table[self._filled : stop] = self._rotation.amplitude * waves
            self._filled = stop
