"""Which guesses get rows, against brute force, and how they are put together and counted."""

import itertools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from outrider import PlannerControls, SamplingParams
from outrider.speculation.drafters.interface import Proposal
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.planning.drafting import _merge
from outrider.speculation.planning.fairness import Allowance
from outrider.speculation.planning.leaves import Tree, leaves_of
from outrider.speculation.planning.tradeoff import Tradeoff
from outrider.speculation.step import ScheduledSequence
from tests.support.running import FREE_ROWS, FakeDrafter, bare_sequence, random_tokens, serving

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("seed", range(30))
def test_the_best_rows_are_found_on_any_staircase(seed):
    choices = random.Random(seed)
    rises = (choices.choice([0, 0, 0.01, 0.4]) for _ in range(16))
    costs = Costs(dict(enumerate(itertools.accumulate(rises, initial=1.0), start=1)))
    survivals = [survivals_of([choices.random() ** 0.4 for _ in range(4)]) for _ in range(3)]
    unbounded = [Allowance(math.inf, 0)] * 3
    tradeoff = Tradeoff(costs, 3.0, 3, costs.of_rows(3), 9, [0] * 3, unbounded, one_length=False)

    def profit(lengths):
        tokens = sum(sum(own[:length]) for own, length in zip(survivals, lengths, strict=True))
        return tokens - 3.0 * (costs.of_rows(3 + sum(lengths)) - costs.of_rows(3))

    possible = [each for each in itertools.product(range(5), repeat=3) if sum(each) <= 9]
    assert profit(tradeoff.best(survivals, 0.0).lengths) == pytest.approx(
        max(map(profit, possible))
    )


def test_a_free_drafter_and_a_model_each_supply_what_they_know(target):
    prompt = random_tokens(12)
    with serving(target, draft=str(target), controls=FREE_ROWS, lookup=False) as service:
        text = prompt + list(service.complete([prompt], GREEDY)[0].token_ids)
        model = service.model.speculation.drafters[-1]

        def knows_three_places_of_four(query):
            start = len(query.sequence.tokens) + len(query.drafted)
            return text[start : start + -start % 4]

        copier = FakeDrafter(knows_three_places_of_four, "copier")
        with serving(target, [copier, model], speculation="fixed", max_draft_tokens=12) as both:
            stats = both.complete([prompt], GREEDY)[0].stats.speculation
    assert stats.tokens_per_step == 13
    assert [stats.by_drafter[name].accepted for name in ("copier", model.name)] == [27, 9]


@pytest.mark.parametrize(("third_row", "tokens_per_step"), [(1.001, 2), (3.0, 1)])
def test_an_overruled_token_gets_a_row_only_where_that_is_cheap(target, third_row, tokens_per_step):
    prompt = random_tokens(12)
    with serving(target, speculation="off") as service:
        text = prompt + list(service.complete([prompt], GREEDY)[0].token_ids)

    def guess(flip):
        return lambda query: [] if query.depth else [text[len(query.sequence.tokens)] ^ flip]

    drafters = [FakeDrafter(guess(0), "modest", 0.0), FakeDrafter(guess(1), "cocksure", 3.0)]
    controls = PlannerControls(step_costs={1: 1, 2: 1, 3: third_row})
    with serving(target, drafters, controls=controls) as service:
        steps = []
        service.observe(steps.append)
        stats = service.complete([prompt], replace(GREEDY, max_tokens=4))[0].stats.speculation
    [first] = steps[1].scheduled
    assert first.drafts[0].drafter == "cocksure"
    assert [draft.drafter for draft in first.path] == [("cocksure", "modest")[first.accepted]]
    assert 1 + first.accepted == tokens_per_step
    assert stats.tokens_per_step * stats.steps == stats.steps + sum(
        count.accepted for count in stats.by_drafter.values()
    )


@pytest.mark.parametrize(
    ("first", "second", "chances"), [(0.85, 0.6, (0.6, 0.34)), (0.85, 0.4, (0.51, 0.4))]
)
def test_the_loser_of_a_disagreement_is_a_leaf_and_the_first_to_be_cut(first, second, chances):
    each = ScheduledSequence(bare_sequence([1, 2], page_table=SimpleNamespace(length=0)), 1)
    for token, chance in enumerate((first, second), start=7):
        _merge(each, Proposal(tokens=[token], chances=[chance], drafter=str(token), follows=[]))
    [leaf] = leaves_of(each, chain := each.survivals(), {})
    assert (*chain, leaf.survival) == pytest.approx(chances)
    assert {leaf.draft.drafter, each.drafts[0].drafter} == {"7", "8"}
    assert Tree(chain, [leaf], handicap=0.5, most=9).worth == chain
    each.verified, each.leaves = 1, [leaf]
    each.cut(1)
    assert (each.verified, each.leaves) == (1, [])


def test_a_reply_counts_its_drafts_by_position(target):
    prompt = random_tokens(12)
    with serving(target, speculation="off") as service:
        [plain] = service.complete([prompt], GREEDY)
    assert plain.stats.speculation.stood_down == {"speculation_off": 39}
    assert plain.stats.speculation.estimated_gain <= 1
    text = [*prompt, *plain.token_ids]

    def right_twice(query):
        first, second, third = [*text[len(query.sequence.tokens) :], 0, 0][:3]
        return [first, second, third ^ 1]

    with serving(target, [FakeDrafter(right_twice)], speculation="fixed") as service:
        stats = service.complete([prompt], GREEDY)[0].stats.speculation
    assert (stats.steps, stats.tokens_per_step, stats.stood_down) == (13, 3, {})
    assert [(count.drafted, count.accepted) for count in stats.by_position] == [
        (13, 13),
        (13, 13),
        (12, 0),
    ]
