"""A measured figure with its spread."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        values = list(samples)
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_ratios(cls, numerators: Iterable[float], denominators: Iterable[float]) -> Self:
        """Pair by pair, because a shared machine changes speed from one minute to the next."""
        return cls.of(top / bottom for top, bottom in zip(numerators, denominators, strict=True))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"
