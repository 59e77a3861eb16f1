"""Real servers, started as the manifests and the image's stand-ins start them."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.containers import (
    FREE_ROWS,
    REQUEST,
    WHOLE_REPLY,
    drafts_accepted_from,
    settings_of,
    started,
)
from tests.deploy.manifests import DEPLOY, documents, llmaz_container, one, playground_claims
from tests.support.gguf_files import write_gguf
from tests.support.running import client_of

STAND_INS = {
    "./llama-server -m {model} -md {draft}": 8080,
    "vllm serve {model} --speculative-model {draft}": 8000,
    "python3 -m vllm.entrypoints.openai.api_server --model {model} "
    "--speculative_model {draft}": 8000,
}


def test_our_runtime_drafts_with_the_model_in_the_draft_role(target, draft, tmp_path):
    container = llmaz_container(playground_claims(), tmp_path)
    main_file, draft_file = (Path(each) for each in container["args"] if each.endswith(".gguf"))
    write_gguf(main_file, target)
    write_gguf(draft_file, draft)
    with started(container, *FREE_ROWS) as http:
        assert http.get(container["readinessProbe"]["httpGet"]["path"]).status_code == 200
        reply = http.post("/v1/completions", json=REQUEST | WHOLE_REPLY).json()
        metrics = http.get("/metrics").text
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("smollm2-1-7b", 128)
    timings = reply["timings"]
    accepted = drafts_accepted_from(reply, draft_file)
    assert timings["draft_n"] >= timings["draft_n_accepted"] >= accepted > 0
    assert set(re.findall(r'model_name="(.*?)"', metrics)) == {reply["model"]}
    assert sorted(tmp_path.iterdir()) == sorted([main_file, draft_file])


@pytest.mark.parametrize("line", STAND_INS, ids=lambda line: line.split()[0])
def test_a_stand_in_serves_and_has_its_peers_port(line, target, draft):
    container = {"command": [word.format(model=target, draft=draft) for word in line.split()]}
    settings = settings_of(container)
    assert (settings["host"], settings["port"]) == ("0.0.0.0", STAND_INS[line])
    with started(container, *FREE_ROWS) as http:
        reply = http.post("/v1/completions", json=REQUEST | WHOLE_REPLY).json()
    assert drafts_accepted_from(reply, draft) > 0


def test_the_dashboard_and_the_autoscaler_read_what_a_server_exports(target):
    with client_of(target) as http:
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    endings = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}
    exported = {family.name + ending for family in families for ending in endings[family.type]}

    dashboard = json.loads((DEPLOY / "grafana/outrider.json").read_text())
    queries = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", [])]
    queries += [each["query"] for each in dashboard["templating"]["list"][1:]]
    for query in queries:
        named = set(re.findall(r"(?:vllm:|outrider_|process_)\w+|[\w:]+(?=\{)", query))
        assert named, query
        assert named <= exported
    [source] = one(documents("aibrix"), "PodAutoscaler")["spec"]["metricsSources"]
    assert f"vllm:{source['targetMetric']}" in exported
