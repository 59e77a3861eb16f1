"""Learns what a model's forward passes cost, from the time that they take.

A cost is a *shape*, which depends on the pass and seldom changes, times the machine's *slowdown*,
which changes all the time and is the same for every model. Only the shape decides a plan. So it is
learned from comparisons that the slowdown drops out of: the target's passes are compared with the
pass before, and a drafter's with the target's latest.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping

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
# After the knots come the costs of a token of context, of attending to it, of an extra expert, and
# of a row past the last knot. Only prefill gets there, and should not bend the knots.
_RATES = 4
# A row's attention costs about this share of reading the same keys and values from memory.
_ATTENTION_PER_READ = 0.25

# Standard deviations, of logarithms.
_LEVEL_STD, _STD_PER_OCTAVE, _STD_PER_KNOT, _RATE_STD = 0.3, 0.1, 0.03, 0.4
_UNTIMED_STD, _MIN_NOISE = 3.0, 0.05
# An error counts for at most this many deviations, so that a stall teaches little. However
# uncertain a figure is, it takes a run of surprises to move it by more than the second number.
_BELIEVABLE_DEVIATIONS, _LARGEST_LONE_ERROR = 2.5, 0.2
_SURPRISE_MEMORY, _DOUBT_PER_SURPRISE, _GREATEST_SURPRISE = 0.9, 0.05, 16
_NOISE_MEMORY = 0.97
# With each pass of the target, this share of what has been learned is in doubt again.
_FORGETTING = 0.002
# A figure sinks no faster than one that is this far above its seed, since each retry costs time.
_MOST_SINKING = 0.2
_PASSES_FOR_THE_SLOWDOWN = 5
# So that learning stays nearly free, each size is learned from once in this much of a model's time.
# Without any update, forgetting still happens once in this many of the target's passes.
_SECONDS_PER_UPDATE, _MOST_PASSES_PER_UPDATE = 0.1, 64
# A pass that takes under this share of the predicted time is always learned from.
_GOOD_NEWS = 0.9


class LearnedCosts(Costs):
    """The shape is a Kalman filter over the logarithms of each knot's cost and of four rates.

    Its prior is a random walk along the rows, so what is learned at one count carries over to the
    larger ones. A figure that has risen above its seed sinks back unless passes confirm it, since
    plans avoid what looks costly, and would never find out that it no longer is.

    A knot is what its rows would cost if they all chose the same experts. The `seed` and `of_rows`
    include the extra ones that they are likely to touch. Without a seed, passes start out free.
    """

    def __init__(
        self,
        seed: Mapping[int, float] | None,
        per_context: float = 0.0,
        spread: ExpertSpread | None = None,
        per_expert: float = 0.0,
    ) -> None:
        super().__init__(table := seed or {1: 1e-4, 2: 2e-4})
        self.spread = spread or ExpertSpread()
        knots = interpolated(table, _KNOTS) - per_expert * self.spread.extra(_KNOTS)
        knots, per_attended = np.maximum.accumulate(knots), _ATTENTION_PER_READ * per_context
        rates = np.maximum([per_context, per_attended, per_expert, knots[-1] / MAX_ROWS], 1e-15)
        self._logs = np.log(np.concatenate([knots, rates]))
        self._seed = self._logs.copy()
        self._covariance = _PRIOR_COVARIANCE + (0 if seed else _UNTIMED_STD**2)
        self._noise_variance, self._surprises = (2 * _MIN_NOISE) ** 2, 0.0
        self._recent = deque[float](maxlen=_PASSES_FOR_THE_SLOWDOWN)
        self._previous: tuple[Load, float] | None = None
        self._passes = 0  # of the target, since the last update
        self._seconds, self._due_at = 0.0, dict[int, float]()
        self._update_table()

    def seconds(self, load: Load) -> float:
        if not load.experts:
            return super().seconds(load)
        surprise = self._extra_experts(load) - self._likely_extra(load.rows)
        return super().seconds(load) + self.slowdown * self.per_expert * surprise

    def observe_target(self, load: Load, seconds: float) -> None:
        previous = self._note_pass(load, seconds := max(seconds, 1e-9))
        if load.experts:
            self.spread.observe(load.rows, load.experts)
        is_telling = previous and (previous[0].rows != load.rows or load.experts)
        if previous and is_telling and self._is_due(load, seconds):
            (error, shares), before = self._compare(load, seconds), self._compare(*previous)
            self._update(error - before[0], shares - before[1])
        self._recent.append(seconds * self.slowdown / self.seconds(load))
        self.note_slowdown(statistics.median(self._recent))

    def observe_drafter(self, load: Load, seconds: float) -> None:
        self._note_pass(load, seconds := max(seconds, 1e-9))
        # Stalls only add time. So a far quicker pass shows that a rise was one, and undoes it.
        if (fall := math.log(self.seconds(load) / seconds)) > 2 * _LARGEST_LONE_ERROR:
            self._logs -= (self._logs - self._seed).clip(0, fall)
        if self._is_due(load, seconds) or self._passes > _PASSES_FOR_THE_SLOWDOWN:
            self._update(*self._compare(load, seconds / self.slowdown))

    def note_slowdown(self, slowdown: float) -> None:
        self.slowdown, self._passes = slowdown, self._passes + 1
        if self._passes >= _MOST_PASSES_PER_UPDATE:
            self._forget()
            self._update_table()

    def _note_pass(self, load: Load, seconds: float) -> tuple[Load, float] | None:
        """Return the pass before. Noise is measured at equal rows, so a wrong shape is no noise."""
        previous, self._previous = self._previous, (load, seconds)
        self._seconds += seconds
        if previous and previous[0].rows == load.rows:
            noise = max(math.log(seconds / previous[1]) ** 2, _MIN_NOISE**2)
            noise = min(noise, _BELIEVABLE_DEVIATIONS**2 * self._noise_variance)
            self._noise_variance += (1 - _NOISE_MEMORY) * (noise - self._noise_variance)
        return previous

    def _is_due(self, load: Load, seconds: float) -> bool:
        if self._seconds < self._due_at.get(rows := min(load.rows, MAX_ROWS), 0):
            return seconds < _GOOD_NEWS * self.seconds(load)
        self._due_at[rows] = self._seconds + _SECONDS_PER_UPDATE
        return True

    def _compare(self, load: Load, seconds: float) -> tuple[float, Floats]:
        """Return the logarithm of a time over the shape, and each figure's share in the shape."""
        amounts = np.zeros(len(self._logs))
        upper = min(max(int(_KNOTS.searchsorted(load.rows)), 1), len(_KNOTS) - 1)
        low, high = _KNOTS[upper - 1], _KNOTS[upper]
        weight = min((load.rows - low) / (high - low), 1.0)
        amounts[upper - 1], amounts[upper] = 1 - weight, weight
        further_rows = max(load.rows - MAX_ROWS, 0)
        amounts[-_RATES:] = load.context, load.attended, self._extra_experts(load), further_rows
        total = (parts := amounts * np.exp(self._logs)).sum()
        return math.log(seconds / total), parts / total

    def _update(self, error: float, shares: Floats) -> None:
        """Take one Kalman step, for an error that depends on the figures by these shares."""
        self._forget()
        pull = self._covariance @ shares
        variance = shares @ pull + self._noise_variance
        bound = _BELIEVABLE_DEVIATIONS * math.sqrt(variance)
        if self._surprises <= 2:
            bound = min(
                bound, max(_LARGEST_LONE_ERROR, _BELIEVABLE_DEVIATIONS * self._noise_variance**0.5)
            )
        self._logs += pull * (max(-bound, min(error, bound)) / variance)
        self._surprises = _SURPRISE_MEMORY * self._surprises + (abs(error) >= bound)
        if abs(error) < bound:
            self._covariance -= np.outer(pull, pull / variance)
        elif self._surprises > 2:  # One stall spoils two comparisons, so this is a real change.
            surprise = min((error / bound) ** 2, _GREATEST_SURPRISE)
            self._covariance += _DOUBT_PER_SURPRISE * surprise * _CHANGE
        self._update_table()

    def _forget(self) -> None:
        doubt, self._passes = 1 - (1 - _FORGETTING) ** self._passes, 0
        self._logs -= doubt * (self._logs - self._seed).clip(0, _MOST_SINKING)
        self._covariance += doubt * (_PRIOR_COVARIANCE - self._covariance)

    def _likely_extra(self, rows: int) -> float:
        return float(self._extra_by_rows[min(rows, MAX_ROWS) - 1])

    def _extra_experts(self, load: Load) -> float:
        if load.experts:
            return max(load.experts - self.spread.chosen, 0.0)
        return self._likely_extra(load.rows)

    def _update_table(self) -> None:
        costs = np.exp(self._logs)
        rates: list[float] = costs[-_RATES:].tolist()
        self._per_context, self._per_attended, self.per_expert, self._per_further_row = rates
        # More rows never take less time. Where figures disagree with that, they meet halfway.
        knots = costs[:-_RATES]
        knots = (np.maximum.accumulate(knots) + np.minimum.accumulate(knots[::-1])[::-1]) / 2
        self._extra_by_rows = np.maximum.accumulate(self.spread.extra(ALL_ROWS))
        self._set_table(np.interp(ALL_ROWS, _KNOTS, knots) + self.per_expert * self._extra_by_rows)


def _covariance_with(tilt_std: float) -> Floats:
    walked = _STD_PER_OCTAVE**2 * np.log2(_KNOTS) + _STD_PER_KNOT**2 * np.arange(len(_KNOTS))
    # The whole curve tilts when a neighbour takes more of the arithmetic than of the memory.
    tilt = tilt_std * np.log2(np.minimum(_KNOTS, 16))
    covariance: Floats = np.diag([*np.zeros(len(_KNOTS)), *[_RATE_STD**2] * _RATES]) + _LEVEL_STD**2
    covariance[:-_RATES, :-_RATES] += np.minimum.outer(walked, walked) + np.outer(tilt, tilt)
    return covariance


_PRIOR_COVARIANCE, _CHANGE = _covariance_with(tilt_std=0.06), _covariance_with(tilt_std=0.4)
