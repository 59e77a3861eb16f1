"""Whole-request time against plain decoding, on recorded traces under a virtual clock."""

import itertools
import statistics
from dataclasses import replace
from functools import cache

import pytest

from tests.replay.noisy import NoisyRig
from tests.replay.rig import Rig, flat, linear, roofline, staircase, traces

DRAFTERS = {
    "good": {"draft_share": 0.09},
    "useless": {"draft_share": 0.09, "lookup": False},
    "costly": {"draft_share": 1.5, "lookup": False},
}
COSTS = pytest.mark.parametrize("cost", [flat, linear, staircase])


def workload(at_once):
    """Chat with some edits. Replies are shorter where there are many, which is harder to repay."""
    mixed = traces("chat")[:3] + traces("edit")[:1] + traces("chat")[3:] + traces("edit")[1:]
    chosen = itertools.islice(itertools.cycle(mixed), max(at_once, 4))
    return [trace.cut(96 if at_once > 8 else 160) for trace in chosen]


@cache
def plain_seconds(cost, at_once, held_out=False):
    texts = traces("held out") if held_out else workload(at_once)
    return [reply.seconds for reply in Rig(cost, lookup=False, noise=0).serve(texts, at_once)]


@pytest.mark.parametrize("at_once", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("drafter", DRAFTERS)
@COSTS
def test_speculation_is_never_slower_and_fair_to_each_request(cost, drafter, at_once):
    texts = [t.misguessed() if drafter == "useless" else t for t in workload(at_once)]
    rig = Rig(cost, **DRAFTERS[drafter], seed=at_once)
    seconds = [reply.quiet_seconds for reply in rig.serve(texts, at_once)]
    plain = plain_seconds(cost, at_once)
    overall = sum(plain) / sum(seconds)
    worst = min(a / b for a, b in zip(plain, seconds, strict=True))
    print(f"{overall:.3f} of plain overall, and {worst:.3f} for the worst request")
    assert overall >= 0.97
    assert worst >= 0.9
    if drafter == "good" and cost is flat:
        # In one wave of 32, fairness decides much, and the gain runs from 1.04 to 1.34 by seed.
        assert overall > (1.02 if at_once == 32 else 1.1)


@pytest.mark.parametrize("at_once", [1, 8])
@pytest.mark.parametrize("useless", [False, True])
@pytest.mark.parametrize("drafter", [{"draft_share": 0.09}, {"head_share": 0.06}], ids=str)
@pytest.mark.parametrize("cost", [flat, roofline])
def test_so_it_is_on_held_out_traces_and_with_a_head(cost, drafter, useless, at_once):
    texts = [trace.misguessed() if useless else trace for trace in traces("held out")]
    plain = plain_seconds(cost, at_once, held_out=True)
    replies = Rig(cost, **drafter, lookup=not useless).serve(texts, at_once)
    overall = sum(plain) / sum(reply.quiet_seconds for reply in replies)
    worst = min(a / reply.quiet_seconds for a, reply in zip(plain, replies, strict=True))
    print(f"{overall:.3f} of plain overall, and {worst:.3f} for the worst request")
    assert overall >= (1.5 if cost is flat and not useless else 0.97)
    assert worst >= 0.9


def test_a_fixed_length_would_fail_those_tests():
    texts = [trace.misguessed() for trace in workload(1)]
    replies = Rig(staircase, **DRAFTERS["useless"], fixed=4).serve(texts)
    assert sum(plain_seconds(staircase, 1)) / sum(r.quiet_seconds for r in replies) < 0.6


def speeds_beside(cost, texts, settings):
    """Each request's speed over its speed in the same batch without speculation."""
    runs = []
    for rig in (Rig(cost, lookup=False), Rig(cost, draft_share=0.09)):
        runs.append([rig.add(t, speculation=s) for t, s in zip(texts, settings, strict=True)])
        rig.run()
    return [a.quiet_seconds / b.quiet_seconds for a, b in zip(*runs, strict=True)], runs[1]


def copying(trace, length=400):
    source = traces("grounded")[2].prompt[:length]
    guessed = {"guesses": source, "probabilities": [0.95] * length}
    return replace(trace, prompt=source, reply=source, **guessed)


@pytest.mark.parametrize("others", [1, 3, 7])
@pytest.mark.parametrize("cost", [flat, linear, staircase, roofline])
def test_neighbours_that_draft_well_cannot_starve_the_rest(cost, others):
    chat = traces("chat")
    texts = [chat[1], chat[2].misguessed(), *[copying(chat[0])] * others]
    speeds, _ = speeds_beside(cost, texts, ["off"] + ["auto"] * (1 + others))
    print(f"{speeds[0]:.3f} when opted out, and at least {min(speeds[1:]):.3f} otherwise")
    assert speeds[0] >= 0.6
    assert min(speeds[1:]) >= 0.9


@pytest.mark.parametrize("length", [3, 10, 30])
@pytest.mark.parametrize("others", [1, 7])
@pytest.mark.parametrize(("speculation", "bound"), [("off", 0.6), ("auto", 0.9)])
def test_a_short_reply_that_arrives_late_is_treated_fairly(length, others, speculation, bound):
    seconds = []
    for rig in (Rig(roofline, lookup=False), Rig(roofline, draft_share=0.09)):
        neighbours = [rig.add(copying(traces("chat")[0], 700)) for _ in range(others)]
        rig.run(until=lambda last=neighbours[-1]: last.sequence.generated > 20)
        late = rig.add(traces("chat")[1].cut(length), speculation=speculation)
        rig.run(until=lambda late=late: late.stats)
        seconds.append(late.quiet_seconds)
    print(f"{seconds[0] / seconds[1]:.3f} when late with speculation {speculation}")
    assert seconds[0] / seconds[1] >= bound


@pytest.mark.parametrize("cost", [flat, staircase, roofline])
def test_a_request_that_opts_out_stops_nobody(cost):
    texts = [traces("chat")[1], copying(traces("chat")[0])]
    speeds, (opted_out, other) = speeds_beside(cost, texts, ["off", "auto"])
    print(f"{speeds[0]:.3f} when opted out, beside {speeds[1]:.3f}")
    assert speeds[0] >= 0.6
    assert other.stats.speculation.tokens_per_step > 2
    assert opted_out.stats.speculation.stood_down == {"speculation_off": len(texts[0].reply)}


@pytest.mark.parametrize("max_tokens", [5, None])
def test_a_short_reply_to_a_long_prompt_does_not_pay_for_a_catch_up(max_tokens):
    rig = Rig(roofline, draft_share=0.09, lookup=False)
    [reply] = rig.serve([traces("grounded")[2].cut(4)], max_tokens=max_tokens)
    assert not rig.draft.passes
    assert "catch_up_not_repaid" in reply.stats.speculation.stood_down


def test_a_catch_up_that_recent_replies_have_repaid_does_not_wait():
    rigs = [NoisyRig("model", seed) for seed in range(4)]
    replies = [reply for rig in rigs for reply in rig.serve(traces("chat"), max_tokens=48)]
    waits = [reply.stats.speculation.stood_down.get("catch_up_not_repaid", 0) for reply in replies]
    assert sum(waits) < len(waits) / 2


def test_short_replies_after_long_ones_soon_stop_paying_for_a_catch_up():
    rig, short = NoisyRig("model", lookup=False), [t.cut(3) for t in traces("grounded")]
    rig.serve(traces("chat") + short)
    spent = rig.speculator.drafting_seconds["model"]
    rig.serve(short)
    assert rig.speculator.drafting_seconds["model"] == spent


def test_a_long_reply_pays_for_a_catch_up():
    [reply] = Rig(roofline, draft_share=0.09, lookup=False).serve(traces("grounded")[2:])
    assert reply.stats.speculation.stood_down["catch_up_not_repaid"] < 20
    assert reply.stats.speculation.estimated_gain > 1.25


@pytest.mark.parametrize("kind", ["chat", "edit", "grounded"])
@pytest.mark.parametrize("cost", [flat, roofline])
def test_auto_keeps_up_with_the_best_fixed_length(cost, kind):
    def seconds(fixed):
        replies = Rig(cost, draft_share=0.09, fixed=fixed).serve(traces(kind)[:6])
        return sum(reply.quiet_seconds for reply in replies)

    assert seconds(None) < 1.05 * min(map(seconds, [2, 3, 5, 8, 15]))


@pytest.mark.parametrize("drafter", [{"draft_share": 0.09}, {"head_share": 0.06}], ids=str)
def test_auto_keeps_up_on_held_out_traces_too(drafter):
    def seconds(fixed):
        replies = Rig(roofline, **drafter, fixed=fixed).serve(traces("held out"))
        return sum(reply.quiet_seconds for reply in replies)

    assert seconds(None) < 1.05 * min(map(seconds, [2, 3, 5, 8]))


def test_the_estimated_gain_is_near_the_true_one():
    texts = traces("chat")[:5]
    plain, fast = Rig(roofline, lookup=False), Rig(roofline, draft_share=0.09)
    errors = [
        b.stats.speculation.estimated_gain * b.decode_seconds / a.decode_seconds
        for a, b in zip(plain.serve(texts), fast.serve(texts), strict=True)
    ]
    assert statistics.mean(errors) == pytest.approx(1, abs=0.05)
