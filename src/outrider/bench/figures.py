"""Summarizes measured samples by their median and their spread."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

# That this many samples all fall on one side of the median has a chance of 1 in 16.
ENOUGH_SAMPLES = 4


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float
    samples: tuple[float, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        values = tuple(samples)
        return cls(statistics.median(values), min(values), max(values), values)

    @classmethod
    def of_ratios(cls, numerators: Iterable[float], denominators: Iterable[float]) -> Self:
        """Divide pair by pair, since a shared machine changes speed from minute to minute."""
        return cls.of(top / bottom for top, bottom in zip(numerators, denominators, strict=True))

    def interval(self) -> tuple[float, float]:
        """Return where the true median lies, by a sign test that errs 1 time in 16 on each side."""
        ordered, count = sorted(self.samples), len(self.samples)
        outliers, ways = 0, 1
        while (ways := ways + math.comb(count, outliers + 1)) << ENOUGH_SAMPLES <= 1 << count:
            outliers += 1
        return ordered[outliers], ordered[-1 - outliers]

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"
