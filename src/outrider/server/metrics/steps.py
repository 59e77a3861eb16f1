"""Sums the engine's decode steps, which alone show what speculation costs and gains."""

import time
from collections import Counter
from dataclasses import dataclass, field

from outrider.speculation.step import Step


@dataclass(slots=True)
class DecodeTotals:
    """Holds the sums over the steps that had no prefill. The engine's thread adds to them.

    Attributes:
        sequences: The sequences in each step, added up.
        plain_seconds: The part of `verify_seconds` that the steps would have taken without drafts.
        by_rows: How many of the steps had each number of tokens in their forward pass.
        started_at: Tells these sums from those of an engine that ran before a restart.
    """

    sequences: int = 0
    accepted: int = 0
    seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    plain_seconds: float = 0.0
    by_rows: Counter[int] = field(default_factory=Counter)
    started_at: float = field(default_factory=time.time)

    def add(self, step: Step, seconds: float, accepted: int) -> None:
        self.sequences += len(step.scheduled)
        self.accepted += accepted
        self.seconds += seconds
        self.draft_seconds += step.draft_seconds
        self.verify_seconds += step.verify_seconds
        self.plain_seconds += step.plain_seconds
        self.by_rows[sum([1 + each.verified for each in step.scheduled])] += 1
