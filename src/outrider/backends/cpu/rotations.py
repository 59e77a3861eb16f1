"""The table by which kernels turn queries and keys to their positions."""

import numpy as np

from outrider.core.arrays import lazy_floats, round_up
from outrider.core.ops import Rotation

_POSITIONS_PER_FILL = 256


class Rotations:
    """Each position's cosines and sines, filled in fixed stretches as sequences reach them."""

    def __init__(self, rotation: Rotation, positions: int) -> None:
        self._frequencies = np.array(rotation.frequencies, np.float32)
        self._amplitude = rotation.amplitude
        self._filled = 0
        # A spare stretch, because kernels load whole vectors and may read past a row's end.
        rows = round_up(positions, _POSITIONS_PER_FILL) + _POSITIONS_PER_FILL
        self.table = lazy_floats(rows, 2 * len(self._frequencies))

    def cover(self, positions: int) -> None:
        while self._filled < positions:
            stop = self._filled + _POSITIONS_PER_FILL
            stretch = np.arange(self._filled, stop, dtype=np.float32)
            angles = np.outer(stretch, self._frequencies).astype(np.float64)
            waves = np.hstack([np.cos(angles), np.sin(angles)])
            self.table[self._filled : stop] = self._amplitude * waves
            self._filled = stop
