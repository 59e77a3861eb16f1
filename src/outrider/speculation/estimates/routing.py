"""How many experts the rows of a pass are likely to touch."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_OCTAVES = np.arange(1, 9)
# Counted in passes: what the first estimate counts for, and how far back a mean reaches.
_FIRST_WEIGHT, _MEMORY = 0.5, 20


class ExpertSpread:
    """Predicts how many experts a pass uses, when each row is routed to `chosen` of them.

    Rows touch fewer experts than random choices would: neighbouring tokens choose alike, and some
    experts are seldom chosen. That shortfall differs between a few drafts and a chunk of prefill,
    so it is learned for each octave of rows. A dense model counts as choosing one expert of one.
    """

    def __init__(self, experts: int = 1, chosen: int = 1) -> None:
        self.chosen = chosen
        self._spare, self._missed = experts - chosen, 1 - chosen / experts
        self._shares = np.ones(len(_OCTAVES))
        self._weights = np.full(len(_OCTAVES), _FIRST_WEIGHT)

    def extra(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Predict how many experts a layer uses beyond those of one row."""
        return np.asarray(np.interp(np.log2(rows), _OCTAVES, self._shares) * self._at_random(rows))

    def observe(self, rows: int, touched: float) -> None:
        if rows > 1 and self._spare:
            nearness = np.maximum(1 - abs(_OCTAVES - min(np.log2(rows), _OCTAVES[-1])), 0)
            self._weights = np.minimum(self._weights + nearness, _MEMORY)
            share = max(touched - self.chosen, 0) / self._at_random(rows)
            self._shares += nearness / self._weights * (share - self._shares)

    def _at_random(self, rows: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(self._spare * (1 - self._missed ** (np.asarray(rows, np.float64) - 1)))
