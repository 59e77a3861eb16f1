"""The scripts in benchmarks/."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.checkpoints import write_folder
from tests.support.commands import run_here

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# From the reference packages that the scripts for heads import.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")


def run_script(name, *arguments):
    script = BENCHMARKS / name
    with mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
        return run_here(
            lambda: runpy.run_path(str(script), run_name="__main__"), script, *arguments
        )


def outcome(drafter, chance, right):
    return json.dumps({"event": "outcome", "drafter": drafter, "chance": chance, "right": right})


def test_never_slower_runs_every_cell(target, draft, prompts_file):
    flags = ["--model", target, "--draft", draft, "--max-tokens", 12, "--rounds", 2]
    flags += ["--prompts", prompts_file, "--long-prompts", prompts_file, "--concurrent-rounds", 1]
    result = run_script("never_slower.py", *flags, "--floor", 0, "--json")
    assert result.returncode == 0, result.stderr
    cells = {cell["cell"]: cell for cell in json.loads(result.stdout)}
    assert [cell["identical_replies"] for cell in cells.values()] == [2, 2, 2, 16, 2, 2]
    assert cells["wrong-drafter"]["accepted_tokens"] == 0

    result = run_script("never_slower.py", *flags, "--cell", "hot", "--floor", "inf")
    [_, row] = result.stdout.splitlines()
    assert (result.returncode, row.split()[0], row.split()[-1]) == (1, "hot", "SLOWER")


def test_never_slower_counts_its_prompts_before_loading(prompts_file):
    result = run_script("never_slower.py", "--model", "./gone.gguf", "--prompts", prompts_file)
    assert result.stderr == "error: concurrent needs 48 prompts from --prompts, not 20\n"


def test_settings_races_servers_against_a_plain_one(target, prompts_file):
    flags = "--server=--speculation fixed", "--prompts", prompts_file, 2, "--max-tokens", 12
    result = run_script("settings.py", target, *flags, "--threads", 1)
    assert result.returncode == 0, result.stderr
    plain, fixed = (line.split() for line in result.stdout.strip().splitlines()[-2:])
    assert (plain[1], plain[-2:], fixed[1], fixed[-1]) == ("off", ["0.00", "2/2"], "fixed", "2/2")


def test_calibration_scores_each_drafter_against_its_own_base_rate(tmp_path):
    lines = [outcome("a", 0.9, True), outcome("a", 0.3, False), '{"event": "plan"}']
    lines += [outcome("b", 1, True), outcome("b", 0.8, True), '{"event": "outc']
    (log := tmp_path / "plan.jsonl").write_text("\n".join(lines))
    result = json.loads(run_script("calibration.py", log, "--json").stdout)
    assert result["overall"]["skill"] == pytest.approx(1 - 0.035 / 0.1875)
    assert [s["skill"] for s in result["by_drafter"].values()] == [pytest.approx(0.8), None]
    bands = {band: score["drafts"] for band, score in result["by_chance"].items()}
    assert bands == {"0.2 to 0.4": 1, "0.8 to 1.0": 3}
    assert "81.3%" in run_script("calibration.py", log).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no outcomes"), ("{\n", "line 1 is not JSON"), (outcome("a", 2, True), "line 1 lacks")],
)
def test_calibration_refuses_a_bad_log(tmp_path, text, message):
    (log := tmp_path / "plan.jsonl").write_text(text)
    assert message in run_script("calibration.py", log).stderr


def test_long_context_reports_each_row_count(target):
    result = run_script("long_context.py", "--model", target, "--short", 20, "--long", 300)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["Rows", "1", "4"]
    assert "own context of 512" in run_script("long_context.py", "--model", target).stderr


def test_hybrid_times_the_model_that_it_writes():
    result = run_script("hybrid.py", "--shape", "tiny", "--rounds", 1)
    assert "In one-row steps" in result.stdout, result.stderr


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("roomy"), max_position_embeddings=16_000)


def test_choices_compares_equal_replies(target, draft):
    flags = ["--model", target, "--draft", draft, "--prompt-tokens", 50, "--rounds", 2]
    result = run_script("choices.py", *flags, "--text", __file__)
    assert [line.split()[-1] for line in result.stdout.splitlines()] == [
        "text",
        "yes",
        "yes",
        "sooner",
    ]


def test_the_agents_later_turns_compute_less_than_their_prompts(roomy):
    result = run_script("agent.py", "--model", roomy, "--rounds", 1)
    assert result.returncode == 0, result.stderr
    first, *later = (line.split() for line in result.stdout.splitlines()[1:7])
    assert first[1] == first[3]
    assert all(int(turn[3]) < int(turn[1]) - int(first[1]) + 1 for turn in later)


def test_a_short_soak_finds_no_fault(roomy, draft):
    flags = ["--model", roomy, "--draft", draft, "--kv-cache-tokens", 1024]
    result = run_script("soak.py", *flags, "--requests", 200)
    assert "same as alone" in result.stdout, result.stderr
    [memory] = (line for line in result.stdout.splitlines() if line.startswith("memory"))
    assert "FAILED" not in result.stdout.replace(memory, ""), result.stdout
    # So short a run is still warming up, and grows by about the 5% that a full one may.
    warm, last = map(int, re.search(r"(\d+) and (\d+) MB", memory).groups())
    assert last < 1.15 * warm, memory


def test_streams_reports_its_parts(target):
    """In a process of its own, since it patches the engine's classes for good."""
    command = [sys.executable, BENCHMARKS / "streams.py", "--model", target, "--streams", "8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == [
        "HTTP",
        "Detokenizing",
        "Both",
        "All",
    ]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("deep"), num_hidden_layers=10)


def test_a_head_that_was_timed_can_be_raced_as_a_useless_one(deep, prompts_file, tmp_path):
    flags = ["--model", deep, "--rounds", 1]
    result = run_script("heads/cost.py", *flags, "--head", "dflash2", "--out", tmp_path)
    assert "projection" in result.stdout, result.stderr
    *_, step, published, gain = map(float, result.stdout.split()[-3:])
    assert gain == pytest.approx(published / step, abs=0.06)

    flags += ["--head", tmp_path / "dflash2", "--prompts", prompts_file, "--max-tokens", 12]
    result = run_script("never_slower.py", *flags, "--cell", "useless-head", "--floor", 0)
    assert result.stdout.split()[-2:] == ["1/1", "ok"], result.stderr


def test_heads_that_have_learned_nothing_fail_the_check_of_acceptance(deep, tmp_path):
    flags = ["--model", deep, "--replies", 2, "--max-tokens", 12, "--seconds", 0.01]
    result = run_script("heads/overfit.py", *flags, "--out", tmp_path)
    rows = [line.split() for line in result.stdout.splitlines()[2:]]
    assert [(row[0], row[-1]) for row in rows] == [("DFlash2", "yes"), ("EAGLE-3", "yes")], (
        result.stderr
    )
    assert result.returncode == 1
