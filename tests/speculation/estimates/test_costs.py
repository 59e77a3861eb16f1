"""Learned costs, against a known truth."""

import math
import random

import numpy as np
import pytest

from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.estimates.learned_costs import LearnedCosts


def test_costs_learn_a_staircase_and_the_price_of_context():
    def truth(load):
        return 0.05 * math.ceil(load.rows / 4) + 2e-5 * load.context + 3e-6 * load.attended

    choices, costs = random.Random(0), LearnedCosts({1: 0.1, 16: 0.2}, per_context=1e-5)
    loads = [Load.of([(choices.randint(1, 12), choices.randint(20, 4000))]) for _ in range(1500)]
    for load in loads:
        costs.observe(load, truth(load) * choices.lognormvariate(0, 0.05))
    for load in loads[:50]:
        assert costs.seconds(load) == pytest.approx(truth(load), rel=0.15)
    by_rows = [costs.of_rows(rows) for rows in range(1, 400)]
    assert by_rows == sorted(by_rows)


@pytest.mark.parametrize("noise", [0.05, 0.4])
def test_costs_do_not_drift_where_rows_and_context_cannot_be_told_apart(noise):
    table = {1: 0.07, 3: 0.07, 4: 0.09, 64: 1.2}
    choices, truth, costs = random.Random(1), Costs(table), LearnedCosts(table, 1e-5)
    truth.per_context, truth.per_attended = costs.per_context, costs.per_attended
    for _ in range(20_000):
        load = Load.of([(choices.choice([1, 2, 4]), 500)])
        costs.observe(load, truth.seconds(load) * choices.lognormvariate(0, noise))
    for rows in (1, 2, 4):
        assert 1 / 2 < costs.of_rows(rows) / truth.of_rows(rows) < 2
    assert costs.of_rows(4) <= costs.of_rows(16) < 32 * costs.of_rows(1)


@pytest.mark.parametrize(("factor", "passes", "believed"), [(10, 1, 1), (3, 4, 3), (0.3, 2, 0.3)])
def test_costs_shrug_off_a_hiccup_and_follow_a_change(factor, passes, believed):
    costs, load = LearnedCosts({1: 0.1, 16: 0.2}, 0.0), Load(1, 0, 0)
    for seconds in [0.1] * 50 + [0.1 * factor] * passes:
        costs.observe(load, seconds)
    assert costs.of_rows(1) == pytest.approx(0.1 * believed, rel=0.2)
    assert costs.of_rows(16) == pytest.approx(0.2 * believed, rel=0.2)


def test_stalls_do_not_make_the_common_size_look_costly():
    dice, true_seconds, ratios = np.random.default_rng(0), {1: 0.02, 4: 0.028}, []
    costs = LearnedCosts(true_seconds, per_context=0.0)
    for _ in range(4000):
        rows, stall = 4 if dice.random() < 0.1 else 1, 1.4 if dice.random() < 0.05 else 1
        costs.observe(Load(rows, 0, 0), true_seconds[rows] * stall * dice.normal(1, 0.03))
        ratios.append(costs.of_rows(4) / costs.of_rows(1))
    assert np.mean(ratios) == pytest.approx(1.4, abs=0.03)
