"""Prometheus's text format.

Gateways scrape twenty times a second, on the cores that decode. prometheus_client would format
every label anew each time, and cannot write the plain "0" that scripts for llama.cpp wait for.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any


class Exposition:
    """Writes families whose samples share some labels. Values pass through `number` first."""

    def __init__(self, number: Callable[[float], object], **labels: str) -> None:
        self._number = number
        self._pairs = [_pair(name, value) for name, value in labels.items()]
        self._braces = _braces(self._pairs)

    def labels(self, **more: object) -> str:
        if not more:
            return self._braces
        return _braces([*self._pairs, *(_pair(name, value) for name, value in more.items())])

    def gauge(self, name: str, meaning: str, value: float, **more: object) -> str:
        sample = f"{name}{self.labels(**more)} {self._number(value)}\n"
        return _header(name, meaning, "gauge") + sample

    def counter(self, name: str, meaning: str, value: float) -> str:
        return f"{_header(name, meaning, 'counter')}{name}{self._braces} {self._number(value)}\n"

    def counters(self, name: str, meaning: str, label: str, counts: Mapping[Any, float]) -> str:
        start = name + "{" + "".join(f"{pair}," for pair in self._pairs)
        copy = dict(counts)  # since another thread goes on counting
        samples = [f"{start}{_pair(label, key)}}} {self._number(n)}\n" for key, n in copy.items()]
        return _header(name, meaning, "counter") + "".join(samples)


class Histogram:
    """One thread may observe while another writes."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.sum += value
        self.counts[bisect_left(self.bounds, value)] += 1


class HistogramText:
    """A histogram under one name, with the names of its series written once."""

    def __init__(self, out: Exposition, name: str, meaning: str, histogram: Histogram) -> None:
        self._histogram = histogram
        self._header = _header(name, meaning, "histogram")
        edges = [*map(float, histogram.bounds), "+Inf"]
        self._series = [f"{name}_bucket{out.labels(le=edge)}" for edge in edges]
        self._series += [f"{name}_count{out.labels()}", f"{name}_sum{out.labels()}"]

    def text(self) -> str:
        counts = list(self._histogram.counts)
        values = [*accumulate(counts), sum(counts), self._histogram.sum]
        samples = (f"{name} {value}\n" for name, value in zip(self._series, values, strict=True))
        return self._header + "".join(samples)


def _header(name: str, meaning: str, kind: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _pair(name: str, value: object) -> str:
    escaped = str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _braces(pairs: Sequence[str]) -> str:
    return "{" + ",".join(pairs) + "}" if pairs else ""
