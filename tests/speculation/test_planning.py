"""The planner's parts, each against brute force or a known truth."""

import itertools
import math
import random

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.speculation.estimates.costs import Costs, LearnedCosts, Load
from outrider.speculation.estimates.survival import Calibrator, Offset, survivals_of
from outrider.speculation.planning.fairness import Allowance
from outrider.speculation.planning.market import Market
from tests.support.running import FREE_ROWS, FakeDrafter, random_tokens, serving

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("seed", range(30))
def test_the_market_finds_the_most_profitable_rows_on_any_staircase(seed):
    choices = random.Random(seed)
    rises = (choices.choice([0, 0, 0.01, 0.4]) for _ in range(16))
    costs = Costs(dict(enumerate(itertools.accumulate(rises, initial=1.0), start=1)))
    survivals = [survivals_of([choices.random() ** 0.4 for _ in range(4)]) for _ in range(3)]
    unbounded = [Allowance(math.inf, 0)] * 3
    market = Market(costs, 3.0, 3, costs.of_rows(3), 9, [0] * 3, unbounded, one_length=False)

    def profit(lengths):
        tokens = sum(sum(own[:length]) for own, length in zip(survivals, lengths, strict=True))
        return tokens - 3.0 * (costs.of_rows(3 + sum(lengths)) - costs.of_rows(3))

    possible = [each for each in itertools.product(range(5), repeat=3) if sum(each) <= 9]
    assert profit(market.best(survivals, 0.0).lengths) == pytest.approx(max(map(profit, possible)))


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


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.4])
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


def test_the_estimator_learns_its_signal_and_a_rate_for_each_kind_of_text():
    def truth(signal, mode):
        return 1 / (1 + math.exp(-signal - {"prose": -1, "code": 1, "tool_call": 2}[mode]))

    choices, calibrator, modes = (
        random.Random(0),
        Calibrator((0, 0)),
        ["prose", "code", "tool_call"],
    )
    for _ in range(6000):
        signal, mode = choices.uniform(-3, 3), choices.choice(modes)
        calibrator.learn((1, signal), mode, Offset(doubt=0), choices.random() < truth(signal, mode))
    for signal, mode in itertools.product((-2, 0, 2), modes):
        chance = calibrator.chance((1, signal), mode, Offset())
        assert chance == pytest.approx(truth(signal, mode), abs=0.12)


def test_a_free_drafter_and_a_model_each_supply_what_they_know(target):
    prompt = random_tokens(12)
    with serving(target, draft=str(target), controls=FREE_ROWS, lookup=False) as service:
        text = prompt + list(service.complete([prompt], GREEDY)[0].token_ids)
        model = service.model.speculation.drafters[-1]

        def knows_three_places_of_four(ask):
            start = len(ask.subject.tokens) + len(ask.guesses)
            return text[start : start + -start % 4]

        copier = FakeDrafter(knows_three_places_of_four, "copier")
        with serving(target, [copier, model], speculation="fixed", max_draft_tokens=12) as both:
            stats = both.complete([prompt], GREEDY)[0].stats.speculation
    assert stats.tokens_per_step == 13
    assert [stats.by_drafter[name].accepted for name in ("copier", model.name)] == [27, 9]


def test_a_reply_counts_its_drafts_by_position(target):
    prompt = random_tokens(12)
    with serving(target, speculation="off") as service:
        [plain] = service.complete([prompt], GREEDY)
    assert plain.stats.speculation.stood_down == {"speculation_off": 39}
    assert plain.stats.speculation.estimated_gain <= 1
    text = [*prompt, *plain.token_ids]

    def right_twice(ask):
        first, second, third = [*text[len(ask.subject.tokens) :], 0, 0][:3]
        return [first, second, third ^ 1]

    with serving(target, [FakeDrafter(right_twice)], speculation="fixed") as service:
        stats = service.complete([prompt], GREEDY)[0].stats.speculation
    assert (stats.steps, stats.tokens_per_step, stats.stood_down) == (13, 3, {})
    assert [(count.drafted, count.accepted) for count in stats.by_position] == [
        (13, 13),
        (13, 13),
        (12, 0),
    ]


def test_stalls_do_not_make_the_common_size_look_dear():
    dice, true_seconds, ratios = np.random.default_rng(0), {1: 0.02, 4: 0.028}, []
    costs = LearnedCosts(true_seconds, per_context=0.0)
    for _ in range(4000):
        rows, stall = 4 if dice.random() < 0.1 else 1, 1.4 if dice.random() < 0.05 else 1
        costs.observe(Load(rows, 0, 0), true_seconds[rows] * stall * dice.normal(1, 0.03))
        ratios.append(costs.of_rows(4) / costs.of_rows(1))
    assert np.mean(ratios) == pytest.approx(1.4, abs=0.03)
