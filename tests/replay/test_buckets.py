"""A GPU pads rows up to a bucket. The planner is told nothing of that, and has only the clock."""

import itertools
from collections import Counter

import pytest

from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.seeding import seed_table
from tests.replay.rig import Rig, roofline, traces

EDGES = (16, 32, 48, 64, 96, 128, 192)
DRAFT_SHARE = 0.25


def padded(rows, milliseconds, edges=EDGES):
    return milliseconds[sum(rows > edge for edge in edges)] / 1000


def gentle(rows):
    return padded(rows, (4, 4.2, 4.5, 4.8, 5.6, 6.4, 8, 10))


def steep(rows):
    return padded(rows, (4, 6.4, 8, 10, 14, 18, 26, 34))


def with_small_buckets(rows):
    return padded(rows, (3.4, 3.7, 4, 4.6, 5.5, 7, 7.5, 10, 12, 17, 21), (1, 4, 8, *EDGES))


def workload(count):
    mixed = [*traces("chat")[:2], *traces("edit")[:1], *traces("chat")[2:]]
    return [trace.cut(64) for trace in itertools.islice(itertools.cycle(mixed), count)]


def passes_at_and_past(rig, edges=EDGES):
    sizes = Counter(rows for _, rows in rig.target.passes)
    return sum(sizes[n] for n in edges), sum(sizes[n + 1] + sizes[n + 2] for n in edges)


def worst_error(costs, truth):
    sides = [rows for edge in EDGES for rows in (edge, edge + 1)]
    return max(abs(costs.of_rows(rows) / truth(rows) - 1) for rows in sides)


def timed_counts(cost, **limits):
    counts = set()
    seed_table(lambda rows: counts.add(rows) or cost(rows), **limits)
    return counts


@pytest.mark.parametrize("cost", [gentle, steep, with_small_buckets])
def test_the_seed_has_every_stair(cost):
    costs, every = LearnedCosts(seed_table(cost), 0.0), range(1, 257)
    assert list(map(costs.of_rows, every)) == pytest.approx(list(map(cost, every)))


def test_many_rows_are_timed_only_where_they_are_cheap_and_allowed():
    assert max(timed_counts(lambda rows: roofline(rows) / 100)) == 32
    assert max(timed_counts(lambda rows: 100 * gentle(rows))) == 32
    assert max(timed_counts(gentle, most=64)) == 64


@pytest.mark.parametrize(("at_once", "least_gain"), [(1, 1.3), (3, 1.3), (8, 1.1), (24, 1.1)])
def test_plans_stop_at_the_edges(at_once, least_gain):
    texts = workload(max(at_once, 6))
    plain = Rig(steep, lookup=False, noise=0).serve(texts, at_once)
    rig = Rig(steep, DRAFT_SHARE, seed=at_once)
    fast = rig.serve(texts, at_once)
    gain = sum(r.quiet_seconds for r in plain) / sum(r.quiet_seconds for r in fast)
    at, past = passes_at_and_past(rig)
    error = worst_error(rig.target_costs, steep)
    print(f"{gain:.3f} of plain, {at} passes at an edge and {past} past one, off by {error:.0%}")
    assert gain > least_gain
    assert at > 5 * past
    assert error < 0.2


@pytest.mark.parametrize("at_once", [1, 16])
def test_a_useless_draft_costs_next_to_nothing(at_once):
    texts = [trace.misguessed() for trace in workload(max(at_once, 6))]
    plain = Rig(steep, lookup=False, noise=0).serve(texts, at_once)
    fast = Rig(steep, DRAFT_SHARE, lookup=False).serve(texts, at_once)
    assert sum(r.quiet_seconds for r in plain) > 0.97 * sum(r.quiet_seconds for r in fast)


def test_plans_find_an_edge_that_the_seed_missed():
    counts = []
    for seed in range(3):  # How soon a probe comes upon the edge is down to chance.
        rig = Rig(lambda rows: padded(rows, (4, 6.4), edges=[20]), DRAFT_SHARE, seed=seed)
        assert rig.target_costs.of_rows(20) > 1.2 * rig.target_costs.of_rows(16)
        rig.serve(workload(96), at_once=6)
        counts.append(passes_at_and_past(rig, [20]))
    at, past = map(sum, zip(*counts, strict=True))
    assert at > max(5 * past, 30)


def test_two_hiccups_leave_no_false_edge():
    costs = LearnedCosts(seed_table(gentle), 0.0)
    for rows, stall in [(32, 1), (48, 1)] * 15 + [(48, 2), (33, 2), (27, 1)]:
        costs.observe_target(Load(rows, 0, 0), stall * gentle(rows))
    assert worst_error(costs, gentle) < 0.15
