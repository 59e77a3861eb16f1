"""Which experts a step runs, and what the planner learns of their cost."""

import json
import random

import numpy as np
import pytest

from outrider import LLM, ConfigError, PlannerControls, SamplingParams
from outrider.backends.step import Segment, StepInput
from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.routing import ExpertSpread
from tests.support.checkpoints import write_folder
from tests.support.running import (
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    reference_runner,
    serving,
)

EXPERTS, CHOSEN = 32, 2
PROMPT = random_tokens(9)
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "intermediate_size": 32}
    return write_folder(tmp_path_factory.mktemp("moe"), family="mixtral", **sizes)


@pytest.fixture(scope="module")
def plain(moe):
    with serving(moe, speculation="off") as service:
        return service.complete([PROMPT], GREEDY)


def decoding_steps(moe, plain, log, speculation="auto", **controls):
    controls, drafters = (
        PlannerControls(log_file=log, **controls),
        [ScriptedDrafter([PROMPT], plain)],
    )
    with serving(moe, drafters, controls=controls, speculation=speculation) as service:
        assert essence(service.complete([PROMPT], GREEDY)[0]) == essence(plain[0])
    events = [json.loads(line) for line in log.read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"][1:]
    return steps, [event for event in events if event["event"] == "draft"]


@pytest.mark.parametrize("rows", [1, 2, 5, 40])
def test_a_pass_runs_each_chosen_expert_once(moe, rows):
    batch, reference = [Segment(random_tokens(rows), 0, range(3), rows)], reference_runner(moe)
    expected = reference.execute_model(StepInput(batch)).experts_touched
    with loaded(moe, quantization="none") as model:
        assert model.runner.execute_model(StepInput(batch)).experts_touched == expected >= CHOSEN


def test_cut_drafts_run_no_experts(moe, plain, tmp_path):
    def run(live):
        (cut_file := tmp_path / f"cut {live}").write_text(f"live {live}")
        log = tmp_path / f"log {live}"
        steps, drafts = decoding_steps(moe, plain, log, "fixed", cut_file=cut_file)
        return [step["experts"] for step in steps], drafts

    uncut, _ = run(live=4)
    one_left, drafts = run(live=1)
    assert len(drafts[0]["survivals"]) == 4
    assert max(one_left) <= 2 * CHOSEN < uncut[0]
    assert set(run(live=0)[0]) == {CHOSEN}


def test_the_planner_starts_from_given_costs(moe, plain, tmp_path):
    """Only the first step is sure to be planned by them: this machine soon teaches it better."""
    free, _ = decoding_steps(moe, plain, tmp_path / "free", expert_costs="1000,0.001,0")
    dear, _ = decoding_steps(moe, plain, tmp_path / "dear", expert_costs=[0, 1, 5000])
    assert free[0]["rows"] > 4
    assert dear[0]["rows"] < free[0]["rows"]


def test_given_costs_follow_their_formula(moe):
    with loaded(moe, controls=PlannerControls(expert_costs="'27.0,0.635,0.542'")) as model:
        costs = model.speculation.target_costs
    for rows in (1, 2, 8, 64):
        touched = EXPERTS * (1 - (1 - CHOSEN / EXPERTS) ** rows)
        assert 1000 * costs.of_rows(rows) == pytest.approx(27 + 0.635 * touched + 0.542 * rows)


@pytest.mark.parametrize("given", ["", "1,2", "1,2,3,4", "1,0,1", "-1,1,1", "1,nan,1", "a,b,c", 5])
def test_bad_expert_costs_show_a_working_form(given):
    with pytest.raises(ConfigError, match=r"like 27,0\.635,0\.542"):
        PlannerControls(expert_costs=given)


def test_expert_costs_where_they_have_no_place(target, caplog):
    with pytest.raises(ConfigError, match="not both"):
        PlannerControls(expert_costs="1,1,1", step_costs="1:1,2:2")
    LLM(target, controls=PlannerControls(expert_costs="1,1,1")).close()
    assert "has no experts" in caplog.text


@pytest.mark.parametrize("first_guess", [0.0002, 0.003])
def test_the_cost_of_an_expert_and_the_spread_are_learned(first_guess):
    """The truth is 8 of 288 experts at 0.635 ms each, and 60% of the random spread."""
    at_random, choices = ExpertSpread(288, 8).extra, random.Random(0)

    def seconds(rows, extra):
        return (27 + 0.635 * (8 + extra) + 0.542 * rows) / 1000

    seed = {rows: seconds(rows, 0) + first_guess * 8 * (rows - 1) for rows in (1, 2, 4, 8, 16)}
    costs = LearnedCosts(seed, 0.0, ExpertSpread(288, 8), first_guess)
    for _ in range(1500):
        rows = choices.randint(1, 8)
        extra = 0.6 * float(at_random(rows)) * choices.uniform(0.5, 1.5)
        costs.observe_target(
            Load(rows, 0, 0, 8 + extra), seconds(rows, extra) * choices.gauss(1, 0.03)
        )
    assert costs.slowdown * costs.per_expert == pytest.approx(0.000635, rel=0.25)
    expected = [seconds(rows, 0.6 * at_random(rows)) for rows in range(1, 9)]
    np.testing.assert_allclose([costs.of_rows(rows) for rows in range(1, 9)], expected, rtol=0.08)


def test_prefill_does_not_change_what_is_expected_of_a_few_rows():
    spread = ExpertSpread(128, 8)
    for _ in range(30):
        spread.observe(4, 26)
    for _ in range(30):
        spread.observe(256, 90)
    assert 8 + spread.extra([1, 4, 256]) == pytest.approx([8, 26, 90], rel=0.02)
