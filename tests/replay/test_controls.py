"""Each of the planner's controls has the effect that it describes."""

import json
import statistics
from dataclasses import replace

import pytest

from outrider.api.controls import read_step_costs
from outrider.speculation.estimates.costs import Costs
from tests.replay.rig import END, Rig, flat, joined, roofline, traces

TABLE = "2:29.7,3:33.1,4:36.5,5:39.8,6:43.1,7:46.0,8:48.9"
SCHEDULE = "[[1,1,7],[2,2,5],[3,3,4],[4,4,3],[5,5,2],[6,32,7]]"
CHAT = traces("chat")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "plan.jsonl"


def events(log, kind):
    return [e for e in map(json.loads, log.read_text().splitlines()) if e["event"] == kind]


def drafts_by_step(log):
    steps = []
    for event in map(json.loads, log.read_text().splitlines()):
        if event["event"] == "step":
            steps.append([])
        elif event["event"] == "draft":
            steps[-1].append(event)
    return [step for step in steps if step]


@pytest.mark.parametrize("lengths", ["request", "batch"])
def test_with_a_table_and_a_schedule_lengths_fall_as_the_batch_grows(tmp_path, lengths):
    means = []
    for size, most in {1: 7, 2: 5, 3: 4, 4: 3, 5: 2, 8: 7, 16: 7, 32: 7}.items():
        log = tmp_path / f"{size}.jsonl"
        controls = {"step_costs": TABLE, "schedule": SCHEDULE, "lengths": lengths, "log_file": log}
        texts = [trace.cut(80) for trace in (CHAT * 3)[: max(size, 12 // size * size)]]
        Rig(Costs(read_step_costs(TABLE)).of_rows, 0.02, **controls).serve(texts, size)
        chosen = [d["verified"] for step in drafts_by_step(log) if len(step) == size for d in step]
        assert max(chosen) <= most
        means.append(statistics.mean(chosen))
    print([round(mean, 2) for mean in means])
    assert means == sorted(means, reverse=True)
    assert means[0] > 2 > 1 > means[-1]


def test_a_table_is_believed_over_the_clock():
    [reply] = Rig(flat, 0.09, step_costs="1:70,2:200").serve(CHAT[:1])
    assert reply.stats.drafted_tokens == 0


def test_a_schedule_can_switch_speculation_off_for_large_batches():
    rig = Rig(flat, 0.09, schedule="1:6,2-8:0")
    assert len(rig.serve(CHAT[:1])[0].stats.speculation.by_position) == 6
    for reply in rig.serve([trace.cut(30) for trace in CHAT[:3]], at_once=3):
        assert reply.stats.speculation.stood_down == {"set_by_control": 30}


@pytest.mark.parametrize("lengths", ["request", "batch"])
def test_one_length_for_the_batch_or_one_for_each_request(log, lengths):
    rig = Rig(
        lambda rows: 0.07 + 0.004 * rows, 0.02, lengths=lengths, explore_every=0, log_file=log
    )
    rig.serve(CHAT[:2] + traces("edit")[:2], at_once=4)
    # Only a request that has run out of guesses may have fewer rows than another.
    even = [
        all(d["verified"] in (max(d["verified"] for d in step), len(d["survivals"])) for d in step)
        for step in drafts_by_step(log)
    ]
    assert all(even) == (lengths == "batch")


@pytest.mark.parametrize(
    ("code_mode", "alone", "beside_prose"),
    [("request", True, True), ("gated", True, False), ("off", False, False)],
)
def test_the_code_mode_says_when_code_has_rates_of_its_own(
    tmp_path, code_mode, alone, beside_prose
):
    for neighbours, expected in ([], alone), ([joined(CHAT[:3])], beside_prose):
        log = tmp_path / f"{len(neighbours)}.jsonl"
        Rig(flat, code_mode=code_mode, log_file=log).serve([*neighbours, traces("edit")[0]], 2)
        assert ("code" in {outcome["mode"] for outcome in events(log, "outcome")}) == expected


def test_drafts_below_the_threshold_are_cut_except_in_every_fourth_step(log):
    Rig(flat, 0.09, fixed=7, min_survival=0.3, explore_every=4, log_file=log).serve(CHAT[:2])
    drafts = events(log, "draft")
    assert [d["exploring"] for d in drafts[:40]] == [False, False, False, True] * 10
    for draft in drafts:
        above = sum(survival >= 0.3 for survival in draft["survivals"])
        assert draft["verified"] == (len(draft["survivals"]) if draft["exploring"] else above)
    assert any(draft["verified"] < len(draft["survivals"]) for draft in drafts)


def test_periodic_steps_are_uncut_even_where_nothing_pays(log):
    Rig(roofline, 1.5, lookup=False, explore_every=10, log_file=log).serve(CHAT[:1])
    assert [d["verified"] for d in events(log, "draft")[:20]] == ([0] * 9 + [4]) * 2


def test_control_files_are_obeyed_from_the_next_step(tmp_path, log):
    length, cut = tmp_path / "length", tmp_path / "cut"
    rig = Rig(flat, 0.02, length_file=length, cut_file=cut, explore_every=0, log_file=log)
    reply = rig.add(joined(CHAT))
    rig.engine.step()

    def next_drafts(file, content):
        file.unlink() if content is None else file.write_text(content)
        first = len(reply.steps)
        rig.run(until=lambda: len(reply.steps) == first + 12)
        return events(log, "draft")[-12:]

    def lengths(file, content):
        return {draft["verified"] for draft in next_drafts(file, content)}

    assert lengths(length, "force 3\n") == {3}
    assert lengths(length, "force 5\n") == {5}
    assert lengths(cut, "live 2") == {2}
    drafts = next_drafts(cut, "tau 0.6")
    assert [d["verified"] for d in drafts] == [
        sum(s >= 0.6 for s in d["survivals"]) for d in drafts
    ]
    assert lengths(cut, "auto") == {5}
    assert lengths(length, "force 99") == {15}
    for adapting in ("", "auto", "nonsense", None):
        assert lengths(length, "force 0") == {0}
        assert len(lengths(length, adapting)) > 2


@pytest.mark.parametrize(("order", "most"), [("live 0", 0), ("live 2", 2), ("tau 1", 0)])
def test_probes_keep_within_a_cut_and_nothing_is_drafted_in_vain(tmp_path, order, most):
    (tmp_path / "cut").write_text(order)
    rig = Rig(roofline, 0.09, cut_file=tmp_path / "cut")
    for reply in rig.serve([*traces("edit")[:2], *CHAT[:2]]):
        assert len(reply.stats.speculation.by_position) == most
        assert reply.stats.speculation.estimated_gain > 0.97


def test_no_control_is_blamed_where_none_is_set():
    replies = Rig(flat, 0.09).serve([replace(t, guesses=[END] * len(t.reply)) for t in CHAT[:2]])
    assert all("set_by_control" not in reply.stats.speculation.stood_down for reply in replies)


def test_the_log_shows_an_estimator_that_beats_the_base_rate(log):
    replies = Rig(roofline, 0.09, log_file=log).serve(traces("chat", "edit", "grounded"))
    for drafter in ("lookup", "model"):
        outcomes = [o for o in events(log, "outcome") if o["drafter"] == drafter]
        rate = statistics.mean(outcome["right"] for outcome in outcomes)
        brier = statistics.mean((o["chance"] - o["right"]) ** 2 for o in outcomes)
        assert brier < 0.8 * rate * (1 - rate)
    assert sum(d["accepted"] for d in events(log, "draft")) == sum(
        reply.stats.accepted_tokens for reply in replies
    )
    steps = events(log, "step")
    assert statistics.median(abs(s["predicted_ms"] / s["verify_ms"] - 1) for s in steps) < 0.06
