"""The CPU back end's table of RoPE cosines and sines."""

import numpy as np

from outrider.backends.angles import rope_angles
from outrider.backends.model_runner import Capacity
from outrider.models.ops import Rope
from outrider.system.arrays import lazy_floats, round_up

_POSITIONS_PER_FILL = 256


class CpuRopeTable:
    """Each position's cosines and sines, filled in fixed stretches as sequences reach them.

    The rows for LongRoPE's short factors come first.
    """

    def __init__(self, rope: Rope, capacity: Capacity) -> None:
        self._rope, self._short_rows = rope, capacity.short_context
        self._filled = 0
        # A spare stretch, because kernels load whole vectors and may read past a row's end.
        rows = round_up(self._short_rows + capacity.positions, _POSITIONS_PER_FILL)
        self.cos_sin = lazy_floats(rows + _POSITIONS_PER_FILL, 2 * len(rope.frequencies))

    def cover(self, rows: int) -> None:
        while self._filled < rows:
            stop = self._filled + _POSITIONS_PER_FILL
            angles = rope_angles(self._rope, np.arange(self._filled, stop), self._short_rows)
            cos_sin = np.hstack([np.cos(angles), np.sin(angles)])
            self.cos_sin[self._filled : stop] = self._rope.amplitude * cos_sin
            self._filled = stop
