"""Real servers, started with the arguments and variables of other servers' deployments."""

import contextlib
import json
import os
import sys

import httpx
import pytest

from outrider.loading.loader import load
from outrider.service.service import Service
from tests.support.checkpoints import write_folder
from tests.support.families import OPT
from tests.support.gguf_files import write_gguf
from tests.support.heads.cases import CASES
from tests.support.running import FREE_ROWS, listening, server_process
from tests.support.settings import ADAPTIVE_ENVIRONMENT, settings_of

HERE = ["--host", "127.0.0.1", "--port", "0"]
# A tiny draft costs as much as its tiny target, so measured costs would stand it down.
SLOW_TARGET = {"OUTRIDER_STEP_COSTS": FREE_ROWS.step_costs}
REQUEST = {"prompt": "Building a website can be done in 10 simple steps:", "n_predict": 128}


@contextlib.contextmanager
def served_here(line):
    """Serve the line's model in this process, on a loopback port of the test's own."""
    config = settings_of(line, OUTRIDER_STEP_COSTS=FREE_ROWS.step_costs).config()
    with contextlib.closing(Service(load(config))) as service, listening(service) as server:
        yield server


def complete(server, **more):
    body = REQUEST | {"seed": 1, "ignore_eos": True} | more
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()


def counts_of(reply, draft):
    return reply["speculation"]["by_drafter"][str(draft)]


def test_llmazs_arguments_for_llama_cpp(target, draft, tmp_path):
    main, small = (write_gguf(tmp_path / f"{each.name}.gguf", each) for each in (target, draft))
    line = (
        f"-m {main} -md {small} --host 0.0.0.0 --port 8080 --draft-max 16 --draft-min 5 --metrics"
    )
    with server_process(*line.split(), "-fa", *HERE, env=os.environ | SLOW_TARGET) as server:
        reply = complete(server)
    assert reply["timings"]["draft_n_accepted"] >= counts_of(reply, small)["accepted"] > 0
    assert "up to 16 tokens" in server.banner
    assert {server.banner.count(flag) for flag in ("--draft-min", "--metrics", " -fa ")} == {1}


def test_llmazs_arguments_for_vllm(target, draft):
    line = f"--model {target} --served-model-name main --speculative_model {draft} --host 0.0.0.0"
    line += " --port 8080 --num_speculative_tokens 5 -tp 1"
    with served_here(f"{line} -n 9") as server:
        reply, unlimited = complete(server), complete(server, n_predict=None)
    assert (reply["model"], counts_of(reply, draft)["accepted"] > 0) == ("main", True)
    assert len(reply["speculation"]["by_position"]) <= 5
    assert unlimited["usage"]["completion_tokens"] == 9


def test_aibrixs_arguments_for_vllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, noise in (("opt-6.7b", 0), ("opt-125m", 0.003)):
        write_folder(tmp_path / "facebook" / name, family="opt", noise=noise, **OPT)
    line = """--host 0.0.0.0 --port 8000 --uvicorn-log-level warning --model facebook/opt-6.7b
        --served-model-name facebook-opt-6
        --speculative-config '{"model": "facebook/opt-125m", "num_speculative_tokens": 5}'"""
    with served_here(line) as server:
        reply = complete(server, model="facebook-opt-6")
        [card] = httpx.get(f"{server.url}/v1/models").json()["data"]
        metrics = httpx.get(f"{server.url}/metrics").text
    assert counts_of(reply, "facebook/opt-125m")["accepted"] > 0
    assert reply["model"] == card["id"] == "facebook-opt-6"
    assert 'model_name="facebook-opt-6"' in metrics


def test_the_adaptive_overlays_environment(tmp_path):
    pair = CASES["dflash2 for glm5_next"].write(tmp_path, None, in_nvfp4=True)
    target, head = pair.target, pair.path
    length_file, cut_file = tmp_path / "length", tmp_path / "cut"
    environment = os.environ | ADAPTIVE_ENVIRONMENT | {"DFLASH_MODEL": str(head)}
    environment |= {"VLLM_ADAPTIVE_K_CONTROL": str(length_file)}
    environment |= {"VLLM_DRAFT_TRUNC_CONTROL": str(cut_file)}
    entry_point = [sys.executable, "-m", "outrider.cli.container"]
    with server_process(target, *HERE, command=entry_point, env=environment) as server:
        plain, adaptive = complete(server, speculation="off"), complete(server)
        length_file.write_text("force 7")
        cut_file.write_text("tau 0")
        forced = complete(server, cache_salt="or lookup would know the reply")
    assert plain["choices"] == adaptive["choices"] == forced["choices"]
    assert 0 < counts_of(adaptive, head)["drafted"] < counts_of(forced, head)["drafted"]
    assert len(forced["speculation"]["by_position"]) == 7


@pytest.mark.parametrize(
    ("method", "names_a_draft", "message"),
    [
        ("eagle3", True, "is of the kind model"),
        ("dflash", False, "but no draft is named"),
        ("mtp", False, "has no MTP layer"),
    ],
)
def test_a_method_that_the_files_contradict_is_refused(
    cli, target, draft, method, names_a_draft, message
):
    config = {"method": method, "model": str(draft) if names_a_draft else None}
    assert message in cli("inspect", "--model", target, "-sc", json.dumps(config))


@pytest.mark.parametrize("node", ["--node-rank 0", "--node-rank 3 --headless"])
@pytest.mark.parametrize("stored", ["modelopt_fp4", "compressed-tensors", "fp8", "awq_marlin"])
def test_a_line_for_glm_in_nvfp4_on_four_machines(node, stored):
    ignored = f"""--quantization {stored} --kv-cache-memory 8000000000 --block-size 2304
        --cudagraph-capture-sizes 8 16 32 --skip-mm-profiling
        --sparse-indexer-topk-backend per_row --tool-parser-plugin parser.py
        --enable-logging-iteration-details --distributed-executor-backend ray"""
    line = f"glm {ignored} -tp 4 --nnodes 4 --master-addr head {node} --kv-cache-dtype fp8_e4m3"
    settings = settings_of(line)
    assert set(settings.without_effect) >= {word for word in ignored.split() if word[0] == "-"}
    assert (settings.config().quantization, settings.config().kv_cache_dtype) == (None, "int8")
