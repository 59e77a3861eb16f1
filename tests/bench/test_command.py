"""`outrider bench`, in a process of its own."""

import json

import pytest

from outrider import ConfigError
from outrider.bench.workloads import read_workload
from tests.support.running import run_cli

LINE = json.dumps({"messages": [{"role": "user", "content": "the café"}]}, ensure_ascii=False)


def test_bench_compares_the_same_replies(target, draft, tmp_path):
    (tmp_path / "mine.jsonl").write_text(f"{LINE}\n{LINE}\n{LINE}\n")
    arguments = ["bench", target, "--draft", draft, "--max-tokens", 16, "--count", 2]
    report = json.loads(run_cli(*arguments, "--prompts", tmp_path / "mine.jsonl", "--json").stdout)
    [result] = report["decoding"]
    assert (result["workload"], result["prompts"], result["identical_replies"]) == ("mine", 2, 2)
    assert [step["rows"] for step in report["steps"]] == [1, 2, 4, 8, 16]
    assert "chat: 2 of 2 replies identical" in run_cli(*arguments).stdout


def test_a_workload_reads_however_it_was_saved_and_names_a_bad_line(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(f"{LINE}\r\n\r\n{LINE}\r\n[]".encode("utf-8-sig"))
    assert read_workload(path, 2).conversations == [json.loads(LINE)["messages"]] * 2
    with pytest.raises(ConfigError, match="line 4"):
        read_workload(path, 3)
