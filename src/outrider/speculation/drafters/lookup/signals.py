"""From the matcher's evidence for a token to the signals that the estimator weighs."""

import math
from functools import lru_cache

from outrider.speculation.drafters.interface import Signals
from outrider.speculation.drafters.lookup.kernels.layout import (
    EVIDENCE_BITS,
    Evidence,
    LookupSource,
)

# Fitted to the recorded replies in tests/replay.
PRIOR = (-2.1, 1.7, 0.95, 0.85, -2.4, 0.9)


@lru_cache(maxsize=4096)
def signals_for(evidence: int) -> Signals:
    matched, votes, voters, source, resumed = (
        evidence >> shift & (1 << EVIDENCE_BITS) - 1 for shift in Evidence
    )
    # Where a match comes from matters until it is long enough to speak for itself.
    doubt = 2 / (2 + matched)
    return (
        1.0,
        math.log1p(matched),
        math.log(votes / voters),
        math.log(votes),
        doubt * (source == LookupSource.REPLIES),
        doubt * resumed,
    )
