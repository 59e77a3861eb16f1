"""A copy mechanism, which lets a draft head point at tokens that the text already has.

Each earlier position gets a score, from how well the tokens before it match the last ones and from
a few counts. A token's weight is the exponential of its logit, plus those of its positions' scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import FloatArray

# Lookup copies from further back than this.
WINDOW = 512
PADDING = -1
# A position's pattern has bit k - 1 set if the token k places before it is the text's kth last.
_COMPARED = 5
PATTERNS, FEATURES = 1 << _COMPARED, 6
MATCH_LENGTHS = np.array([(~bits & bits + 1).bit_length() - 1 for bits in range(PATTERNS)])
_REMOTENESS = np.log(np.arange(WINDOW, 0, -1, dtype=np.float32)) / 2 - 2


class Positions(NamedTuple):
    """What is known of each position of each text. `features` has a last axis of `FEATURES`."""

    patterns: NDArray[np.intp]
    features: FloatArray


def describe_positions(texts: NDArray[np.int64], rarity: FloatArray) -> Positions:
    """Describe texts of up to `WINDOW` tokens, one to a row, with `PADDING` before short ones."""
    (count, length), patterns = texts.shape, np.zeros(texts.shape, np.intp)
    for back in range(1, min(_COMPARED + 1, length)):
        patterns[:, back:] |= (texts[:, :-back] == texts[:, -back, None]) << (back - 1)
    matched, keys = MATCH_LENGTHS[patterns], patterns + PATTERNS * np.arange(count)[:, None]
    alike = np.bincount(keys[texts != PADDING], minlength=PATTERNS * count)
    features = np.ones((count, length, FEATURES), np.float32)
    features[..., 1] = rarity[texts]
    features[..., 2] = features[:, -1:, 1]
    features[..., 3] = _REMOTENESS[-length:]
    features[..., 4] = (np.log(np.maximum(alike, 1)) / 2)[keys]
    features[..., 5] = matched < matched.max(axis=1, keepdims=True)
    return Positions(patterns, features)


@dataclass(frozen=True)
class CopyMechanism:
    """`weights` has a row of `FEATURES` for each pattern, and `rarity` a number for each token."""

    weights: FloatArray
    rarity: FloatArray

    def logits(self, text: Sequence[int]) -> tuple[NDArray[np.int64], FloatArray]:
        """Return the tokens near the end of the text, and the logit of copying each."""
        recent = np.array(text[-WINDOW:], np.int64)
        [patterns], [features] = describe_positions(recent[None], self.rarity)
        scores = np.einsum("pf,pf->p", self.weights[patterns], features)
        tokens, places = np.unique(recent, return_inverse=True)
        return tokens, np.log(np.bincount(places, np.exp(scores, dtype=float)), dtype=np.float32)
