"""The angles in a table of rotations, which every back end lays out alike."""

import numpy as np
from numpy.typing import NDArray

from outrider.models.ops import Rope


def angles_of(rotation: Rope, rows: NDArray[np.integer], short_rows: int) -> NDArray[np.float64]:
    """The first `short_rows` are the positions of a short sequence. Any other's follow, from 0.

    Angles are rounded to float32, as the models' makers round them. They are returned as doubles,
    whose waves come out the same however long the table is.
    """
    short = rows[:, None] < short_rows
    positions = np.where(short, rows[:, None], rows[:, None] - short_rows)
    frequencies = np.where(short, rotation.frequencies_for(short=True), rotation.frequencies)
    return (positions.astype(np.float32) * frequencies.astype(np.float32)).astype(np.float64)
