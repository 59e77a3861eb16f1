"""Learned costs, against a known truth."""

import math
import random

import numpy as np
import pytest

from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.seeding import seed_table

SHAPE = {1: 0.05, 2: 0.052, 3: 0.06, 4: 0.07, 8: 0.12, 64: 0.9}
TRUTH = Costs(SHAPE)


def rows_of(count):
    return Load(count, 0, 0)


def relative(costs, rows):
    return costs.of_rows(rows) / costs.of_rows(1)


def test_costs_learn_a_staircase_and_the_price_of_context():
    def truth(load):
        return 0.05 * math.ceil(load.rows / 4) + 2e-5 * load.context + 3e-6 * load.attended

    choices, costs = random.Random(0), LearnedCosts({1: 0.1, 16: 0.2}, per_context=1e-5)
    loads = [Load.of([(choices.randint(1, 12), choices.randint(20, 4000))]) for _ in range(1500)]
    for load in loads:
        costs.observe_target(load, truth(load) * choices.lognormvariate(0, 0.05))
    for load in loads[:50]:
        assert costs.seconds(load) == pytest.approx(truth(load), rel=0.15)
    by_rows = [costs.of_rows(rows) for rows in range(1, 400)]
    assert by_rows == sorted(by_rows)


def test_large_prefill_steps_bend_neither_the_table_nor_the_slowdown():
    def truth(rows):  # As on a GPU, where rows are nearly free until there are hundreds.
        return max(0.01 + 4e-6 * rows, 2.5e-5 * rows)

    costs = LearnedCosts({rows: truth(rows) for rows in (1, 64, 192, 256)})
    for rows in [1, 1, 2048, 2048, 2048] * 60:
        costs.observe_target(rows_of(rows), truth(rows))
    for rows in (1, 64, 256, 2048):
        assert costs.of_rows(rows) == pytest.approx(truth(rows), rel=0.2)


@pytest.mark.parametrize("noise", [0.05, 0.4])
def test_costs_do_not_drift_where_rows_and_context_cannot_be_told_apart(noise):
    choices, costs = random.Random(1), LearnedCosts(SHAPE, 1e-5)
    truth = LearnedCosts(SHAPE, 1e-5)
    for _ in range(10_000):
        load = Load.of([(choices.choice([1, 2, 4]), 500)])
        costs.observe_target(load, truth.seconds(load) * choices.lognormvariate(0, noise))
    for rows in (2, 4, 16):
        assert relative(costs, rows) == pytest.approx(relative(truth, rows), rel=noise + 0.1)


@pytest.mark.parametrize(("factor", "passes", "believed"), [(10, 2, 1), (3, 3, 3), (0.3, 3, 0.3)])
def test_costs_shrug_off_a_hiccup_and_follow_a_change(factor, passes, believed):
    costs = LearnedCosts(SHAPE)
    for seconds in [SHAPE[1]] * 50 + [SHAPE[1] * factor] * passes:
        costs.observe_target(rows_of(1), seconds)
    assert [costs.of_rows(rows) / SHAPE[rows] for rows in SHAPE] == pytest.approx([believed] * 6)


def test_a_slow_spell_at_one_size_builds_no_wall():
    costs = LearnedCosts(SHAPE)
    for rows, slowdown in [(1, 1), (3, 1)] * 30 + [(3, 2.5)] * 100 + [(1, 2.5)] + [(1, 1)] * 5:
        costs.observe_target(rows_of(rows), slowdown * SHAPE[rows])
    assert costs.of_rows(3) == pytest.approx(SHAPE[3], rel=0.03)


def test_a_wall_that_no_pass_confirms_sinks_back():
    costs = LearnedCosts(SHAPE)
    for rows in [1, 3] * 200:
        costs.observe_target(rows_of(rows), SHAPE[rows] * (1.5 if rows == 3 else 1))
    assert relative(costs, 3) > 1.4 * relative(TRUTH, 3)
    for _ in range(1500):
        costs.observe_target(rows_of(1), SHAPE[1])
    assert relative(costs, 3) < 1.1 * relative(TRUTH, 3)


def test_a_drafter_that_was_timed_in_a_slow_spell_speeds_up_with_the_machine():
    costs = LearnedCosts({1: 0.004, 16: 0.02})
    for _ in range(200):
        costs.note_slowdown(3.0)
        costs.observe_drafter(rows_of(1), 3 * 0.005)
    costs.note_slowdown(1.0)
    assert costs.of_rows(1) == pytest.approx(0.005, rel=0.03)


def test_stalls_do_not_make_the_common_size_look_costly():
    dice, true_seconds, ratios = np.random.default_rng(0), {1: 0.02, 4: 0.028}, []
    costs = LearnedCosts(true_seconds)
    for _ in range(4000):
        rows, stall = 4 if dice.random() < 0.1 else 1, 1.4 if dice.random() < 0.05 else 1
        costs.observe_target(rows_of(rows), true_seconds[rows] * stall * dice.normal(1, 0.03))
        ratios.append(relative(costs, 4))
    assert np.mean(ratios) == pytest.approx(1.4, abs=0.03)


@pytest.mark.parametrize("quick_from", range(2, 24, 3))
def test_a_seed_has_no_wall_where_the_machine_changed_speed(quick_from):
    passes = iter(range(1000))
    seed = seed_table(lambda n: TRUTH.of_rows(n) * (1 if next(passes) >= quick_from else 1.4))
    for rows in (2, 3, 4):
        assert seed[rows] / seed[1] == pytest.approx(relative(TRUTH, rows), rel=0.1)
