"""Log-probabilities under the model's own distribution."""

import math
from collections.abc import Sequence

import numpy as np

from outrider.api.results import TokenLogprob
from outrider.sampling.cutoffs import relative_weights
from outrider.system.arrays import FloatArray


def token_logprob(
    logits: FloatArray, token: int, alternatives: int, pieces: Sequence[bytes]
) -> TokenLogprob:
    log_total = float(logits.max()) + math.log(relative_weights(logits, 1).sum())

    def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        logprob = float(logits[token]) - log_total
        return TokenLogprob(token_id=token, token_bytes=pieces[token], logprob=logprob, top=top)

    return entry(token, tuple(map(entry, _likeliest(logits, min(alternatives, len(logits))))))


def _likeliest(logits: FloatArray, count: int) -> list[int]:
    """In falling order; of equal tokens, the lowest first."""
    if count == 0:
        return []
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    order = np.argsort(-logits[contenders], kind="stable")[:count]
    return [int(token) for token in contenders[order]]
