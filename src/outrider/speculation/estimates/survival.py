"""Turns a drafter's signals into the chance that its token is accepted, learning from outcomes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from outrider.sequence.text_mode import TextMode

# A drafter's evidence for one token, such as its own confidence: the regression's inputs.
Signals = Sequence[float]

# Variances of log-odds, before anything is known.
_BIAS_VARIANCE, _SIGNAL_VARIANCE, _MODE_VARIANCE, _SEQUENCE_VARIANCE = 1.0, 0.05, 0.2, 0.25
# The share of its prior variance that a weight regains at each outcome.
_FORGETTING, _SEQUENCE_FORGETTING = 0.003, 0.03
# Nothing is taken for certain, so that a few outcomes can always turn a belief around.
_MAX_LOG_ODDS = 5.5


@dataclass(slots=True)
class Offset:
    """A belief about how much likelier acceptance is in one sequence, or in one kind of text."""

    mean: float = 0.0
    variance: float = _SEQUENCE_VARIANCE


class Calibrator:
    """Bayesian logistic regression, one outcome at a time, with a variance for each weight."""

    def __init__(self, prior: Signals) -> None:
        self._weights = list(prior)
        self._prior_variances = [_BIAS_VARIANCE] + [_SIGNAL_VARIANCE] * (len(prior) - 1)
        self._variances = self._prior_variances.copy()
        self._modes = defaultdict[TextMode, Offset](lambda: Offset(0.0, _MODE_VARIANCE))

    def chance(self, signals: Signals, mode: TextMode, own: Offset) -> float:
        odds = sum(map(mul, self._weights, signals)) + self._modes[mode].mean + own.mean
        return 1 / (1 + math.exp(-max(-_MAX_LOG_ODDS, min(odds, _MAX_LOG_ODDS))))

    def learn(self, signals: Signals, mode: TextMode, own: Offset, right: bool) -> None:
        chance, in_mode = self.chance(signals, mode, own), self._modes[mode]
        pulls = list(map(mul, self._variances, signals))
        variance = sum(map(mul, pulls, signals)) + in_mode.variance + own.variance
        curvature = chance * (1 - chance)
        damping = 1 / (1 + variance * curvature)
        move, certainty = (right - chance) * damping, curvature * damping
        for i, pull in enumerate(pulls):
            self._weights[i] += pull * move
            self._variances[i] -= pull * pull * certainty
            self._variances[i] += _FORGETTING * (self._prior_variances[i] - self._variances[i])
        for offset, prior_variance, forgetting in (
            (in_mode, _MODE_VARIANCE, _FORGETTING),
            (own, _SEQUENCE_VARIANCE, _SEQUENCE_FORGETTING),
        ):
            offset.mean += offset.variance * move
            offset.variance -= offset.variance**2 * certainty
            offset.variance += forgetting * (prior_variance - offset.variance)

    def reset_confidence(self) -> None:
        """Let the next outcomes count for much, since what was learned may be out of date."""
        self._variances[0] = max(self._variances[0], 2 * _BIAS_VARIANCE)


def log_odds(chance: float) -> float:
    chance = max(1e-3, min(chance, 1 - 1e-3))
    return math.log(chance / (1 - chance))


def survivals_of(chances: Sequence[float]) -> list[float]:
    """Return for each draft token the chance that it and all before it are accepted."""
    return list(accumulate(chances, mul))
