"""A real Prometheus reads a real server, and answers the dashboard's queries."""

import contextlib
import json

import httpx
import pytest
import yaml

from tests.deploy.containers import REQUEST, WHOLE_REPLY
from tests.deploy.manifests import DEPLOY
from tests.deploy.rigs import attempt, daemon, free_ports
from tests.support.running import FREE_ROWS, client_of, wait_until

pytestmark = pytest.mark.deploy_rig


@pytest.fixture(scope="module")
def http(target, draft):
    with client_of(target, draft=str(draft), controls=FREE_ROWS) as client:
        client.post("/v1/completions", json=REQUEST | WHOLE_REPLY)
        yield client


def test_promtool_objects_only_to_names_that_are_our_peers(http):
    result = attempt("promtool", "check", "metrics", input=http.get("/metrics").text)
    assert result.returncode == 3, result.stderr  # which is for style; 1 is for a wrong format
    complaints = {line for line in result.stderr.splitlines() if "contain ':'" not in line}
    assert {line.split()[0] for line in complaints} == {"vllm:iteration_tokens_total"}


def test_every_panel_of_the_dashboard_has_data(http, tmp_path):
    job = {"job_name": "ours", "static_configs": [{"targets": [http.base_url.netloc.decode()]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (file := tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = {"config.file": file, "storage.tsdb.path": tmp_path, "web.listen-address": address}

    def values_of(query):
        for variable, value in {
            "$model": ".*",
            "$instance": ".*",
            "$__rate_interval": "1m",
        }.items():
            query = query.replace(variable, value)
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        assert answer.status_code != 400, answer.text
        results = answer.raise_for_status().json()["data"]["result"]
        return [result["value"][1] for result in results if result["value"][1] != "NaN"]

    def has_seen_traffic():
        for speculation in ("auto", "off"):
            http.post("/v1/completions", json=REQUEST | WHOLE_REPLY | {"speculation": speculation})
        with contextlib.suppress(httpx.HTTPError):
            return values_of("count_over_time(outrider_steps_total[1m]) > 5")

    panels = json.loads((DEPLOY / "grafana/outrider.json").read_text())["panels"]
    with daemon("prometheus", tmp_path, **flags):
        wait_until(has_seen_traffic, seconds=60)
        for panel in (each for each in panels if each["type"] != "row"):
            answers = [values_of(each["expr"]) for each in panel["targets"]]
            assert any(answers), panel["title"]
