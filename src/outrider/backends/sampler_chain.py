"""llama.cpp's chain of samplers, in any order. It runs on the host, whatever the back end.

A filter takes the logits of the tokens that are left, and says which of them to keep.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from outrider.backends.row_sampling import COLDEST, Penalties, SamplerChain
from outrider.system.arrays import FloatArray

Values = NDArray[np.float64]
Kept = NDArray[np.bool_]

# Mirostat 1 fits Zipf's law to this many of the likeliest tokens.
_ZIPF_TOKENS = 100
_LOWEST = float(np.finfo(np.float32).min)


def run_chain(logits: FloatArray, chain: SamplerChain) -> FloatArray:
    """Return logits to draw from at temperature 1. At least one of those given must be finite."""
    values, left = logits.astype(np.float64), np.flatnonzero(logits > -np.inf)
    for name, setting in chain.steps:
        if name == "penalties" and chain.penalties:
            penalize(values, chain.penalties)
        elif name == "dry" and chain.dry:
            values[chain.dry.tokens] += chain.dry.values
        elif name == "temperature" and setting:
            values[left] /= max(setting, COLDEST)
        elif name == "temperature":
            left = left[[values[left].argmax()]]
        elif name == "mirostat_1":
            left = left[_mirostat_1(values[left], setting, len(logits))]
        else:
            left = left[_FILTERS[name](values[left], setting)]
    result = np.full_like(logits, -np.inf)
    result[left] = np.maximum(values[left] - values[left].max(), _LOWEST)
    return result


def penalize(logits: FloatArray | Values, penalties: Penalties) -> None:
    seen, scale = penalties.seen, np.float32(penalties.repetition)
    values, times = logits[seen], np.bincount(penalties.counted, minlength=len(logits))[seen]
    values = np.where(values > 0, values / scale, values * scale)
    frequent = penalties.frequency * times.astype(np.float32)
    logits[seen] = values - frequent - penalties.presence * (times > 0)


def _logprobs(logits: Values) -> Values:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _top_k(logits: Values, count: float) -> Kept:
    rank = -min(int(count), len(logits))
    return np.asarray(logits >= np.partition(logits, rank)[rank])


def _top_p(logits: Values, share: float) -> Kept:
    descending = -np.sort(-logits)
    mass = np.cumsum(np.exp(_logprobs(descending)))
    return np.asarray(logits >= descending[min(int(np.searchsorted(mass, share)), len(mass) - 1)])


def _min_p(logits: Values, share: float) -> Kept:
    return np.asarray(logits >= logits.max() + np.log(share))


def _top_n_sigma(logits: Values, deviations: float) -> Kept:
    return np.asarray(logits >= logits.max() - deviations * logits.std())


def _typical(logits: Values, share: float) -> Kept:
    """Keep the tokens whose surprise is nearest the entropy, until they have more than `share`."""
    probabilities = np.exp(logprobs := _logprobs(logits))
    distances = np.abs(logprobs - (probabilities * logprobs).sum())
    order = np.argsort(distances)
    last = min(int(np.searchsorted(probabilities[order].cumsum(), share, "right")), len(order) - 1)
    return np.asarray(distances <= distances[order[last]])


def _exclude_top_choices(logits: Values, threshold: float) -> Kept:
    """Of the tokens that are at least as likely as the threshold, keep only the least likely."""
    kept = np.exp(_logprobs(logits)) < threshold
    if len(likely := np.flatnonzero(~kept)):
        kept[likely[logits[likely].argmin()]] = True
    return kept


def _mirostat_1(logits: Values, most_surprise: float, vocab_size: int) -> Kept:
    """Keep as many tokens as give this surprise, in bits, if their ranks follow Zipf's law."""
    top = -np.sort(-logits[_top_k(logits, _ZIPF_TOKENS)])[:_ZIPF_TOKENS]
    steps = np.diff(np.log(np.arange(1, len(top) + 1)))
    with np.errstate(all="ignore"):  # Equal logits, or a single one, fit no such law.
        exponent = (steps * -np.diff(top)).sum() / (steps * steps).sum()
        excess = exponent - 1
        count = (excess * np.exp2(most_surprise) / (1 - vocab_size**-excess)) ** (1 / exponent)
    return _top_k(logits, max(np.nan_to_num(count), 1))


def _mirostat_2(logits: Values, most_surprise: float) -> Kept:
    logprobs = _logprobs(logits)
    return np.asarray(logprobs >= min(-most_surprise * np.log(2), logprobs.max()))


_FILTERS: dict[str, Callable[[Values, float], Kept]] = {
    "top_n_sigma": _top_n_sigma,
    "top_k": _top_k,
    "typ_p": _typical,
    "top_p": _top_p,
    "min_p": _min_p,
    "xtc": _exclude_top_choices,
    "mirostat_2": _mirostat_2,
}
