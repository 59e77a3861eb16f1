"""Top-k, top-p and min-p. Each keeps the likeliest tokens, so together they are one floor."""

import math

import numpy as np

from outrider.api.params import SamplingParams
from outrider.system.arrays import FloatArray


def lowest_kept_logit(logits: FloatArray, params: SamplingParams, temperature: float) -> float:
    """Tokens that tie with the last one kept are kept too."""
    floor = -math.inf
    if params.top_k > 0 and logits.min() == floor:  # a partition of many ties is very slow
        logits = logits[logits > floor]
    if 0 < params.top_k < len(logits):
        logits = np.partition(logits, -params.top_k)[-params.top_k :]
        floor = float(logits[0])
    if params.top_p < 1:
        floor = max(floor, _nucleus_floor(logits, temperature, params.top_p))
    if params.min_p > 0:
        floor = max(floor, float(logits.max()) + temperature * math.log(params.min_p))
    return floor


def relative_weights(logits: FloatArray, temperature: float) -> FloatArray:
    """Probabilities, scaled so that the largest is one."""
    sharpness = np.float32(1 / max(temperature, 1e-20))
    return np.asarray(np.exp((logits - logits.max()) * sharpness))


def _nucleus_floor(logits: FloatArray, temperature: float, top_p: float) -> float:
    weights = relative_weights(logits, temperature)
    total = float(weights.sum())
    # Even all together, the tokens below this weight fit in what the nucleus leaves out.
    contenders = logits[weights >= (1 - top_p) * total / len(logits)]
    descending = np.sort(contenders)[::-1]
    mass = np.cumsum(relative_weights(descending, temperature), dtype=np.float64)
    return float(descending[min(int(np.searchsorted(mass, top_p * total)), len(mass) - 1)])
