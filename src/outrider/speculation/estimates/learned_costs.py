"""Learns what a model's forward passes cost, from the time that they take."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from outrider.speculation.estimates.costs import (
    ALL_ROWS,
    MAX_ROWS,
    Costs,
    Floats,
    Load,
    interpolated,
)
from outrider.speculation.estimates.routing import ExpertSpread

# Cost is a staircase whose edges depend on the kernels, so each likely count of rows, called a
# knot, has its own figure.
_KNOTS = np.array([*range(1, 73), 80, 96, 97, 128, 129, 192, 193, MAX_ROWS])
# After the knots come the costs of a token of context, of attending to it, and of an extra expert.
_RATES = 3
# A row's attention costs about this share of reading the same keys and values from memory.
_ATTENTION_PER_READ = 0.25

# Standard deviations, of logarithms.
_MIN_NOISE = 0.08
_SPEED_STD, _STD_PER_OCTAVE, _STD_PER_KNOT, _RATE_STD = 0.4, 0.15, 0.03, 0.4
# The share of its prior variance that every figure regains at each observation.
_FORGETTING = 0.004
_SURPRISE_DEVIATIONS = 3.5
_NOISE_MEMORY = 0.97
# How far the rates may move from their seeds, beside the cost of one row.
_RATE_LEEWAY = np.log([3, 3, 10])
# Rows in one pass never cost much more than in a pass each.
_LOG_CEILINGS = np.log(2 * _KNOTS - 1)
# So that learning stays nearly free, each size is sampled once in this much time, or in this many
# passes if they are quick. That waits until it has long been right, and two passes in a row that
# are far off end it.
_SECONDS_PER_SAMPLE, _MAX_PASSES_PER_SAMPLE, _ROUTINE_DEVIATIONS = 0.2, 8, 2.0
_PASSES_TO_SETTLE = 40


class _Slowdown(NamedTuple):
    """The rows of a pass that was suddenly slower, and the filter's state before it."""

    rows: int
    costs: Costs
    logs: Floats
    covariance: Floats


class LearnedCosts(Costs):
    """An extended Kalman filter over the logarithms of each knot's cost and of three rates.

    Its uncertainty is mostly about the machine's speed, which moves every figure alike. The rest is
    a random walk along the rows, so what is learned at one count carries over to the larger ones.

    A knot is what its rows would cost if they all chose the same experts. The `seed` and `of_rows`
    include the extra ones that they are likely to touch.
    """

    def __init__(
        self,
        seed: Mapping[int, float],
        per_context: float,
        spread: ExpertSpread | None = None,
        per_expert: float = 0.0,
    ) -> None:
        super().__init__(seed)
        self.spread = spread or ExpertSpread()
        knots = interpolated(seed, _KNOTS) - per_expert * self.spread.extra(_KNOTS)
        rates = np.maximum([per_context, _ATTENTION_PER_READ * per_context, per_expert], 1e-15)
        self._logs = np.log(np.concatenate([np.maximum.accumulate(knots), rates]))
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._rate_seeds = self._logs[-_RATES:] - self._logs[0]
        self._suspicion, self._noise_variance = 0.0, _MIN_NOISE**2
        self._slowdown: _Slowdown | None = None
        self._last_seconds: dict[int, float] = {}
        self._passes, self._due_at, self._off = 0, dict[int, int](), False
        self._update_table()

    def seconds(self, load: Load) -> float:
        if not load.experts:
            return super().seconds(load)
        surprise = self._extra_experts(load) - self._likely_extra(load.rows)
        return super().seconds(load) + self.per_expert * surprise

    def observe(self, load: Load, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        self._undo_false_slowdown(load, seconds)
        predicted = self.seconds(load)
        self._note_noise(load.rows, seconds)
        if load.experts:
            self.spread.observe(load.rows, load.experts)
        error = math.log(seconds / predicted)
        self._passes += 1
        # Stalls are all slow, so to sample every lone outlier would drag the common sizes up.
        was_off, self._off = self._off, error**2 > _ROUTINE_DEVIATIONS**2 * self._noise_variance
        if was_off and self._off:
            self._passes, self._due_at = 0, {}
        if _PASSES_TO_SETTLE < self._passes < self._due_at.get(load.rows, 0):
            return
        pause = min(int(_SECONDS_PER_SAMPLE / predicted), _MAX_PASSES_PER_SAMPLE)
        self._due_at[load.rows] = self._passes + pause
        self._update_filter(load, predicted, error)

    def _update_filter(self, load: Load, predicted: float, error: float) -> None:
        """Take one Kalman step. `error` is the logarithm of the measured time over `predicted`."""
        shares = self._parts(load) / predicted
        self._covariance += _FORGETTING * (_PRIOR_COVARIANCE - self._covariance)
        error = self._believable(error, shares, load.rows)
        pull = self._covariance @ shares
        gain = pull / (shares @ pull + self._noise_variance)
        self._logs += gain * error
        self._covariance -= np.outer(gain, pull)
        self._keep_plausible(load.rows)
        self._update_table()

    def _undo_false_slowdown(self, load: Load, seconds: float) -> None:
        """Forget a slowdown if the next pass of about the same size is as quick as ever.

        Otherwise the filter would put a wall between the two sizes, which no plan would cross.
        """
        slowdown, self._slowdown = self._slowdown, None
        if slowdown and 2 * load.rows > slowdown.rows:
            before, now = slowdown.costs.seconds(load), self.seconds(load)
            if seconds**2 < before * now:
                self._logs, self._covariance = slowdown.logs, slowdown.covariance
                self._update_table()

    def _note_noise(self, rows: int, seconds: float) -> None:
        """Measure noise between passes of one size, so that a wrong estimate does not count."""
        if before := self._last_seconds.get(rows):
            variance = self._noise_variance
            sample = min(math.log(seconds / before) ** 2 / 2, 4 * variance)
            variance += (1 - _NOISE_MEMORY) * (sample - variance)
            self._noise_variance = max(variance, _MIN_NOISE**2)
        if rows <= _KNOTS[-1]:
            self._last_seconds[rows] = seconds

    def _parts(self, load: Load) -> Floats:
        """Split the predicted time among the knots and rates that it comes from."""
        parts = np.zeros(len(self._logs))
        upper = min(max(int(_KNOTS.searchsorted(load.rows)), 1), len(_KNOTS) - 1)
        low, high = _KNOTS[upper - 1], _KNOTS[upper]
        weight = min((load.rows - low) / (high - low), 1.0)
        seconds = self.of_rows(load.rows) - self.per_expert * self._likely_extra(load.rows)
        parts[upper - 1], parts[upper] = (1 - weight) * seconds, weight * seconds
        parts[-_RATES:] = (
            self.per_context * load.context,
            self.per_attended * load.attended,
            self.per_expert * self._extra_experts(load),
        )
        return parts

    def _likely_extra(self, rows: int) -> float:
        return float(self._extra_by_rows[min(rows, MAX_ROWS) - 1])

    def _extra_experts(self, load: Load) -> float:
        if load.experts:
            return max(load.experts - self.spread.chosen, 0.0)
        return self._likely_extra(load.rows)

    def _believable(self, error: float, shares: Floats, rows: int) -> float:
        """Clip the error of one slow pass. A second, or a fast one, means that costs changed."""
        bound = _SURPRISE_DEVIATIONS * math.sqrt(
            shares @ self._covariance @ shares + self._noise_variance
        )
        self._suspicion = 0.8 * self._suspicion + (error > bound)
        if error < -bound or (error > bound and self._suspicion > 1.3):
            self._covariance += min(error**2, 1.0) * _CHANGE
            self._suspicion = 0.0
            if error > 0:
                self._slowdown = _Slowdown(
                    rows, self.frozen(), self._logs.copy(), self._covariance.copy()
                )
            return error
        return min(error, bound)

    def _keep_plausible(self, rows: int) -> None:
        """Keep seldom-seen figures from drifting. Where two disagree, the one just seen wins."""
        logs, rates = self._logs[:-_RATES], self._logs[-_RATES:]
        seen = min(int(_KNOTS.searchsorted(rows)), len(_KNOTS) - 1)
        np.minimum.accumulate(logs[seen::-1], out=logs[seen::-1])
        logs[0] = max(logs[0], logs[seen] - _LOG_CEILINGS[seen])
        np.minimum(np.maximum.accumulate(logs), logs[0] + _LOG_CEILINGS, out=logs)
        seeds = logs[0] + self._rate_seeds
        rates[:] = np.minimum(np.maximum(rates, seeds - _RATE_LEEWAY), seeds + _RATE_LEEWAY)

    def _update_table(self) -> None:
        costs = np.exp(self._logs)
        rates: list[float] = costs[-_RATES:].tolist()
        self.per_context, self.per_attended, self.per_expert = rates
        self._extra_by_rows = np.maximum.accumulate(self.spread.extra(ALL_ROWS))
        same_experts = np.interp(ALL_ROWS, _KNOTS, costs[:-_RATES])
        self._set_table(same_experts + self.per_expert * self._extra_by_rows)


def _covariance_of(speed: float, per_octave: float, per_knot: float, rate: float) -> Floats:
    walked = per_octave**2 * np.log2(_KNOTS) + per_knot**2 * np.arange(len(_KNOTS))
    covariance: Floats = np.diag([*np.zeros(len(_KNOTS)), *[rate**2] * _RATES]) + speed**2
    covariance[:-_RATES, :-_RATES] += np.minimum.outer(walked, walked)
    return covariance


_PRIOR_COVARIANCE = _covariance_of(_SPEED_STD, _STD_PER_OCTAVE, _STD_PER_KNOT, _RATE_STD)
_CHANGE = _covariance_of(speed=1.0, per_octave=0.4, per_knot=0.1, rate=0.0)
# A change also tilts the whole curve, as when memory gets faster and arithmetic does not.
_TILT = 0.8 * np.log2(np.minimum(_KNOTS, 16))
_CHANGE[:-_RATES, :-_RATES] += np.outer(_TILT, _TILT)
