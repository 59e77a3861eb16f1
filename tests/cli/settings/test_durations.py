"""Durations as Go writes them."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.api.durations import seconds_of


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("5m", 300), ("1h30m", 5400), ("-1m30s", -90), (".5h", 1800), ("250ms", 0.25), (" 7 ", 7)],
)
def test_units_add_up(value, seconds):
    assert (seconds_of(value), seconds_of(seconds)) == (seconds, seconds)


@pytest.mark.parametrize(
    "value", ["", "m", "5d", "5 m", "1h30", "--1s", "1" * 999, math.nan, 10**400, True, None]
)
def test_anything_else_is_refused(value):
    with pytest.raises(ValueError, match="is not a duration"):
        seconds_of(value)


@given(st.text("0123456789.+-hmsnuµ e"))
def test_text_gives_a_finite_number_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert math.isfinite(seconds_of(text))
