"""Reads durations as Go writes them, and so as Ollama's users do: `90s`, `5m` or `1h30m`."""

import math
import re
import reprlib

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(?:(?P<bare>{_NUMBER})|(?:{_TERM.pattern})+)")
_LONGEST_TEXT = 100


def seconds_of(value: str | float) -> float:
    """Return the seconds, which may be negative. A number without a unit is seconds already."""
    seconds = math.nan
    if isinstance(value, str):
        if len(text := value.strip()) <= _LONGEST_TEXT and (found := _DURATION.fullmatch(text)):
            terms = [(found["bare"], "s")] if found["bare"] else _TERM.findall(text)
            seconds = sum(float(count) * _UNITS[unit] for count, unit in terms)
            seconds *= -1 if text[0] == "-" else 1
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        seconds = float(value)
    if math.isnan(seconds):
        raise ValueError(f"{reprlib.repr(value)} is not a duration like 90s, 5m or 1h30m")
    return seconds
