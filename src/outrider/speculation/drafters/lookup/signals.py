"""From the matcher's evidence for a token to the signals that the estimator weighs."""

import math
from functools import lru_cache

from outrider.speculation.drafters.interface import Signals
from outrider.speculation.drafters.lookup.kernels.layout import EVIDENCE_BITS, Evidence, Source

PRIOR = (-2.1, 1.7, 0.95, 0.8, -1.4, 0.85)


@lru_cache(maxsize=4096)
def signals_for(evidence: int) -> Signals:
    matched, votes, voters, source, resumed = (
        evidence >> shift & (1 << EVIDENCE_BITS) - 1 for shift in Evidence
    )
    return (
        1.0,
        math.log1p(matched),
        math.log(votes / voters),
        math.log(votes),
        float(source == Source.REPLIES),
        # Being in the right place matters until the match is long enough to speak for itself.
        2 * resumed / (2 + matched),
    )
