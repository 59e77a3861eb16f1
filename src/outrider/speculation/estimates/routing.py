"""How many experts the rows of a pass are likely to touch."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LEAST_DIVERSITY, _MOST_DIVERSITY = 0.05, 2.0
_LEARNING_RATE = 0.1


class ExpertSpread:
    """Each row chooses `chosen` of a layer's experts. A dense model chooses one of one.

    Attributes:
        diversity: Every row after the first counts as this many that choose at random. It is
            below 1 in practice, since neighbouring tokens choose alike.
    """

    def __init__(self, experts: int = 1, chosen: int = 1) -> None:
        self.chosen = chosen
        self.diversity = 1.0
        self._spare = experts - chosen
        self._log_missed = math.log(1 - chosen / experts) if self._spare else 0.0

    def extra(self, rows: ArrayLike) -> NDArray[np.float64]:
        """The experts that a layer touches beyond those of one row."""
        draws = self.diversity * (np.asarray(rows, np.float64) - 1)
        return np.asarray(self._spare * (1 - np.exp(self._log_missed * draws)))

    def observe(self, rows: int, touched: float) -> None:
        """A damped Newton step. So many rows that they touch every expert teach nothing."""
        if rows > 1 and self._spare:
            expected = float(self.extra(rows))
            slope = (expected - self._spare) * self._log_missed * (rows - 1)
            step = (touched - self.chosen - expected) * slope / (slope**2 + 1)
            diversity = self.diversity + _LEARNING_RATE * min(max(step, -1), 1)
            self.diversity = min(max(diversity, _LEAST_DIVERSITY), _MOST_DIVERSITY)
