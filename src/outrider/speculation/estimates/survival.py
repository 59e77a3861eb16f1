"""Turns a drafter's signals into the chance that its guess is right, and learns from outcomes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

from outrider.speculation.drafters.interface import Signals
from outrider.speculation.estimates.text_mode import TextMode

# Variances of log-odds, before anything is known.
_BASE_DOUBT, _SIGNAL_DOUBT, _MODE_DOUBT, _REQUEST_DOUBT = 1.0, 0.05, 0.2, 0.25
# The share of its first doubt that a weight regains at each outcome.
_FORGETTING, _REQUEST_FORGETTING = 0.003, 0.03
# Nothing is taken for certain, so that a few outcomes can always turn a belief around.
_MAX_LOG_ODDS = 5.5


@dataclass(slots=True)
class Offset:
    """A belief about how much likelier guesses are in one request, or in one kind of text."""

    mean: float = 0.0
    doubt: float = _REQUEST_DOUBT


class Calibrator:
    """Bayesian logistic regression, one outcome at a time, with a variance for each weight."""

    def __init__(self, prior: Signals) -> None:
        self._weights = list(prior)
        self._first_doubts = [_BASE_DOUBT] + [_SIGNAL_DOUBT] * (len(prior) - 1)
        self._doubts = self._first_doubts.copy()
        self._modes: defaultdict[TextMode, Offset] = defaultdict(lambda: Offset(0.0, _MODE_DOUBT))

    def chance(self, signals: Signals, mode: TextMode, request: Offset) -> float:
        odds = sum(map(mul, self._weights, signals)) + self._modes[mode].mean + request.mean
        return 1 / (1 + math.exp(-max(-_MAX_LOG_ODDS, min(odds, _MAX_LOG_ODDS))))

    def learn(self, signals: Signals, mode: TextMode, request: Offset, right: bool) -> None:
        chance, in_mode = self.chance(signals, mode, request), self._modes[mode]
        pulls = list(map(mul, self._doubts, signals))
        doubt = sum(map(mul, pulls, signals)) + in_mode.doubt + request.doubt
        curvature = chance * (1 - chance)
        damping = 1 / (1 + doubt * curvature)
        move, certainty = (right - chance) * damping, curvature * damping
        for i, pull in enumerate(pulls):
            self._weights[i] += pull * move
            self._doubts[i] -= pull * pull * certainty
            self._doubts[i] += _FORGETTING * (self._first_doubts[i] - self._doubts[i])
        for offset, first_doubt, forgetting in (
            (in_mode, _MODE_DOUBT, _FORGETTING),
            (request, _REQUEST_DOUBT, _REQUEST_FORGETTING),
        ):
            offset.mean += offset.doubt * move
            offset.doubt -= offset.doubt**2 * certainty
            offset.doubt += forgetting * (first_doubt - offset.doubt)

    def reopen(self) -> None:
        """What was learned may be out of date, so let the next outcomes count for much."""
        self._doubts[0] = max(self._doubts[0], 2 * _BASE_DOUBT)


def log_odds(chance: float) -> float:
    chance = max(1e-3, min(chance, 1 - 1e-3))
    return math.log(chance / (1 - chance))


def survivals_of(chances: Sequence[float]) -> list[float]:
    """For each guess, the chance that it and all before it are right."""
    survival = 1.0
    return [survival := survival * chance for chance in chances]
