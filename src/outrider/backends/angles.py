"""The angles of a RoPE table, which every back end lays out alike."""

import numpy as np
from numpy.typing import NDArray

from outrider.models.specs import Rope


def rope_angles(rope: Rope, rows: NDArray[np.integer], short_rows: int) -> NDArray[np.float64]:
    """Return the angle of each frequency in these `rows` of a RoPE table.

    The first `short_rows` have LongRoPE's short factors. Then the positions begin again from 0.
    Angles are rounded to float32, as in the models' reference code. They are returned as doubles,
    whose sines and cosines come out the same however long the table is.
    """
    short = rows[:, None] < short_rows
    positions = np.where(short, rows[:, None], rows[:, None] - short_rows)
    frequencies = np.where(short, rope.frequencies_for(short=True), rope.frequencies)
    return (positions.astype(np.float32) * frequencies.astype(np.float32)).astype(np.float64)
