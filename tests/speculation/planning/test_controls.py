"""Reading the planner's controls, and the replies that they must leave alone."""

import itertools
import json
import os

import pytest

from outrider import LLM, ConfigError, PlannerControls, SamplingParams
from outrider.api.controls import read_schedule, read_step_costs
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.planning.policy import DraftPolicy
from tests.support.running import FREE_ROWS, essence, random_tokens, run_cli, serving

PARAMS = SamplingParams(max_tokens=60, temperature=0.8, seed=3, logprobs=2, ignore_eos=True)
PROMPTS = [random_tokens(9, seed=1) * 3, random_tokens(40, seed=2), random_tokens(1)]


@pytest.mark.parametrize("given", ["2:30,4:40", " '4 : 40, 2:30.0,' ", {4: 40, 2: 30}])
def test_a_cost_table_is_linear_between_and_beyond_its_points(given):
    costs = Costs(read_step_costs(given))
    milliseconds = [1000 * costs.of_rows(rows) for rows in (1, 2, 3, 4, 10, 1000)]
    assert milliseconds == pytest.approx([25, 30, 35, 40, 70, 5020])


@pytest.mark.parametrize(
    "given", ["1:7,2-4:5", "[[2,4,5],[1,1,7]]", "'[[1, 1, 7], [2, 4, 5]]'", [(1, 1, 7), (2, 4, 5)]]
)
def test_a_schedule_reads_in_every_form(given):
    assert read_schedule(given) == [(1, 7), (2, 5)]


def test_a_cost_table_never_falls():
    assert read_step_costs("1:30,2:29,3:40") == {1: 0.03, 2: 0.03, 3: 0.04}


def test_a_range_of_the_schedule_holds_until_the_next_begins():
    policy = DraftPolicy(PlannerControls(schedule="2-3:5,8-9:64"), 15, fixed=False)
    assert [policy.next_limits(size).max_drafted for size in (1, 2, 3, 7, 8, 50)] == [
        15,
        5,
        5,
        5,
        15,
        15,
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("step_costs", ["", "2:30", "2:30,2:31", "a:1,b:2", "0:1,1:2", "1:nan,2:3", 5]),
        ("schedule", ["", "7", "1-4:5,3:2", "4-2:1", "1:65", "[[1,2]]", "[1]", "[[", "[]", 5]),
        ("lengths", ["each"]),
        ("code_mode", [1]),
        ("min_survival", [-0.1, 2, float("nan"), "0.3"]),
        ("explore_every", [-1, 1.5]),
        ("cut_file", [3, "a\0b"]),
    ],
)
def test_a_bad_control_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(ConfigError, match=f"^{name} must be"):
            PlannerControls(**{name: value})


@pytest.mark.parametrize(
    "content",
    [b"force 3", b" Force\t3\r\n\r\n", "force 3\n".encode("utf-8-sig")],
)
def test_a_control_file_reads_however_it_was_saved(tmp_path, content):
    (tmp_path / "length").write_bytes(content)
    rules = DraftPolicy(
        PlannerControls(length_file=tmp_path / "length"), 15, fixed=False
    ).next_limits(1)
    assert (rules.max_drafted, rules.forced) == (3, True)


@pytest.mark.parametrize(
    ("make", "warnings"),
    [
        (lambda path: None, 0),
        (lambda path: path.write_text(""), 0),
        (lambda path: path.write_text("auto\n"), 0),
        (lambda path: path.mkdir(), 2),
        (os.mkfifo, 0),
        *[
            (lambda path, content=content: path.write_bytes(content), 2)
            for content in (b"force", b"force -1", b"tau 1.5", b"tau nan", b"live 2.5", b"\xff\x1b")
        ],
    ],
)
def test_any_other_control_file_means_adapt(tmp_path, caplog, make, warnings):
    make(path := tmp_path / "control")
    policy = DraftPolicy(PlannerControls(length_file=path, cut_file=path), 15, fixed=False)
    unsteered = DraftPolicy(PlannerControls(), 15, fixed=False).next_limits(1)
    assert [policy.next_limits(1) for _ in range(3)] == [unsteered] * 3
    assert len(caplog.messages) == warnings
    assert all(message.isprintable() for message in caplog.messages)


@pytest.fixture(scope="module")
def plain(target):
    with serving(target, speculation="off") as service:
        return [essence(reply) for reply in service.complete(PROMPTS, PARAMS)]


@pytest.mark.parametrize(
    "controls",
    [
        {},
        {"step_costs": "2:29.7,3:33.1,4:36.5,5:39.8,6:43.1,7:46.0,8:48.9"},
        {"schedule": "1:7,2:5,3-32:2"},
        {"lengths": "batch"},
        {"code_mode": "gated"},
        {"code_mode": "off"},
        {"min_survival": 0.3},
        {"explore_every": 4},
    ],
    ids=str,
)
def test_no_control_changes_a_reply(target, draft, plain, tmp_path, controls):
    log = tmp_path / "plan.jsonl"
    controls = PlannerControls(**{"step_costs": FREE_ROWS.step_costs} | controls, log_file=log)
    with LLM(target, draft=draft, controls=controls) as llm:
        replies = llm.generate(PROMPTS, PARAMS)
    assert list(map(essence, replies)) == plain
    logged = [json.loads(line).get("accepted", 0) for line in log.read_text().splitlines()]
    assert sum(logged) == sum(reply.stats.accepted_tokens for reply in replies) > 0


def test_editing_the_control_files_in_mid_reply_changes_no_reply(target, draft, plain, tmp_path):
    length, cut = tmp_path / "length", tmp_path / "cut"
    lengths = itertools.cycle(["force 7", "auto", "force 0", "force 2", "", "for"])
    cuts = itertools.cycle(["live 1", "tau 0.5", "auto", "live 0", "tau 0"])
    controls = PlannerControls(length_file=length, cut_file=cut)
    with serving(target, draft=str(draft), controls=controls) as service:
        forward = service.model.worker.forward

        def edit_and_forward(segments):
            length.write_text(next(lengths))
            cut.write_text(next(cuts))
            return forward(segments)

        service.model.worker.forward = edit_and_forward
        replies = service.complete(PROMPTS, PARAMS)
    assert list(map(essence, replies)) == plain
    stats = replies[0].stats.speculation
    assert len(stats.by_position) >= 7
    assert stats.stood_down["set_by_control"] > 0


def test_a_log_that_cannot_be_written_is_refused_at_once_and_later_survived(
    target, plain, tmp_path, caplog
):
    controls = PlannerControls(log_file=(log := tmp_path / "logs" / "plan.jsonl"))
    with pytest.raises(ConfigError, match="cannot write the plan log"):
        LLM(target, controls=controls)
    log.parent.mkdir()
    with LLM(target, controls=controls) as llm:
        log.unlink()
        log.parent.rmdir()
        assert list(map(essence, llm.generate(PROMPTS, PARAMS))) == plain
    assert sum("plan log" in message for message in caplog.messages) == 1


def test_steps_that_only_read_prompts_are_logged_and_not_held_in_memory(target, tmp_path):
    with LLM(target, controls=PlannerControls(log_file=(log := tmp_path / "plan.jsonl"))) as llm:
        for prompt in PROMPTS:
            llm.generate(prompt, SamplingParams(max_tokens=1))
    events = [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert events == ["step"] * len(PROMPTS)


def test_every_control_has_a_flag(target, draft, tmp_path):
    (tmp_path / "length").write_text("force 5")
    (tmp_path / "cut").write_text("live 3")
    flags = (
        "--step-costs 2:29.7,3:33.1 --draft-schedule [[1,1,7]] --draft-lengths batch "
        "--code-mode gated --min-survival 0 --explore-every 4 --no-reply-memory "
        "--length-file length --cut-file cut --plan-log plan.jsonl --max-tokens 60"
    )
    result = run_cli("generate", target, "the", "--draft", draft, *flags.split(), cwd=tmp_path)
    assert "estimated gain" in result.stderr
    events = map(json.loads, (tmp_path / "plan.jsonl").read_text().splitlines())
    assert [e["verified"] for e in events if e["event"] == "draft"][:4] == [3, 3, 3, 5]
