"""`outrider bench`."""

import json
import os
from xml.etree import ElementTree

import pytest

from tests.support.commands import assert_one_error_line, outrider
from tests.support.running import listening, run_cli, serving


@pytest.fixture(autouse=True)
def few_timed_passes(monkeypatch):
    monkeypatch.setattr("outrider.bench.steps._ROUNDS", 1)


def bench(target, *flags, run=outrider, **options):
    result = run("bench", target, "--max-tokens", 16, *flags, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_json_compares_the_same_replies(target, draft, prompts_file):
    flags = ["--draft", draft, "--prompts", prompts_file, "--count", 5, "--concurrency", 2]
    report = json.loads(bench(target, *flags, "--fixed", "3,2", "--json"))
    [result] = report["decoding"]
    assert (result["workload"], result["prompts"], result["identical_replies"]) == ("mine", 4, 4)
    assert list(report["verdicts"]) == ["mine"]
    fixed = {rival["name"]: rival["identical_replies"] for rival in result["fixed"]}
    assert fixed == {"fixed 2": 4, "fixed 3": 4}
    assert result["best_fixed"] in result["fixed"]
    assert [step["rows"] for step in report["steps"]] == [1, 2, 4, 8, 16]
    assert (report["concurrency"], 0 < report["lookup_share"] < 1) == (2, True)
    assert report["draft_pass"]["milliseconds"]["low"] > 0
    plain, speculative = result["profiles"]["plain"], result["profiles"]["speculative"]
    assert plain["milliseconds"]["drafting"] == 0 < speculative["milliseconds"]["drafting"]


def test_built_in_prompts_give_an_answer_and_a_plot_on_an_ascii_terminal(target, tmp_path):
    plot, ascii_only = tmp_path / "plot.svg", os.environ | {"PYTHONIOENCODING": "ascii"}
    text = bench(target, "--count", 2, "--plot", plot, run=run_cli, env=ascii_only)
    assert text.lstrip().startswith("Speculation ")
    assert "Speculation changed no reply" in text
    assert "###" in text
    assert all(heading in text for heading in ("Attention", "Python", "Int8 peak"))
    assert "edit" in [node.text for node in ElementTree.parse(plot).findall("{*}text")]


@pytest.mark.torch_backend
def test_the_torch_back_end_gives_all_but_the_profile_and_the_limits(
    cli, target, draft, prompts_file, monkeypatch
):
    monkeypatch.setattr("outrider.backends.torch.backend.processor_name", lambda: "Some Card")
    flags = ["--backend", "torch", "--device", "cpu", "--draft", draft, "--fixed", 2]
    flags += ["--prompts", prompts_file, "--count", 1, "--max-tokens", 6]
    report = json.loads(cli("bench", target, *flags, "--json"))
    [result] = report["decoding"]
    assert report["processor"] == "Some Card"
    assert [step["rows"] for step in report["steps"]] == [1, 2, 4, 8, 16, 32, 64, 128]
    assert report["draft_pass"]["milliseconds"]["low"] > 0
    assert result["identical_replies"] == result["best_fixed"]["identical_replies"] == 1
    assert (result["profiles"], result["share_of_read_rate"]) == ({}, None)


def test_servers_get_each_prompt_once(target, prompts_file, mock, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up")
    flags = ["--prompts", prompts_file, "--count", 3, "--json"]
    with serving(target, threads=1) as service, listening(service) as ours:
        flags += ["--against", ours.url, "--against", mock.url]
        flags += ["--against-model", "chosen", "--against-key-env", "MOCK_KEY"]
        report = json.loads(bench(target, *flags))
    identical = {r["name"]: r["identical_replies"] for r in report["decoding"][0]["against"]}
    assert identical == {f"{ours.url}/v1": 3, f"{mock.url}/v1": 0}
    asked = [body["messages"][0]["content"] for body in mock.requests]
    assert len(asked) == len(set(asked)) == 1 + 3
    assert {body["model"] for body in mock.requests} == {"chosen"}
    assert set(mock.keys) == {"Bearer made-up"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--count 0", "at least 1"),
        ("--max-tokens 1", "at least 2"),
        ("--fixed 2,x", "invalid lengths value: '2,x'"),
        ("--fixed 5 --max-draft-tokens 4", "from 1 to 4, not 5"),
        ("--fixed 2 --speculation fixed", "--speculation auto"),
        ("--plot gone/plot.svg", "cannot write gone/plot.svg"),
        ("--plot plot.png", "must end in .svg"),
        ("--plot plot.svg --prompts gone.jsonl", "cannot read gone.jsonl"),
        ("--against-model x", "must follow the --against"),
        ("--against {url} --against {url}/v1/", "one server twice"),
        ("--against {url}", "sent no usage"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_is_opened(
    tmp_path, mock, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    mock.answer = lambda body: mock.stream(mock.events()[:-1])
    result = outrider("bench", "./gone.gguf", *flags.format(url=mock.url).split())
    assert_one_error_line(result, message)
    assert not list(tmp_path.iterdir())
