"""What gateways, autoscalers and preStop hooks read from /metrics."""

import contextlib

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.server.metrics import family, render
from tests.support.running import FREE_ROWS, client_of, listening, wait_until

BODY = {"prompt": "the rider rides ahead", "max_tokens": 40, "seed": 1, "ignore_eos": True}
# AIBrix's gateway reads them all. The inference gateway reads the first three and the info.
READ_BY_GATEWAYS = {
    "gauge": [
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "gpu_cache_usage_perc",
        "cpu_cache_usage_perc",
        "cache_config_info",
    ],
    "counter": [
        "prompt_tokens_total",
        "generation_tokens_total",
        "prefix_cache_queries_total",
        "prefix_cache_hits_total",
        "request_success_total",
    ],
    "histogram": [
        "time_to_first_token_seconds",
        "time_per_output_token_seconds",
        "e2e_request_latency_seconds",
        "request_queue_time_seconds",
        "request_inference_time_seconds",
        "request_prefill_time_seconds",
        "request_decode_time_seconds",
        "request_prompt_tokens",
        "request_generation_tokens",
        "iteration_tokens_total",
    ],
}


def samples_of(text):
    return [sample for each in text_string_to_metric_families(text) for sample in each.samples]


def as_a_hook_reads(http, *names):
    """Like grep NAME | grep -v '#' | awk '{print $2}'."""
    lines = [line for line in http.get("/metrics").text.splitlines() if "#" not in line]
    return [line.split()[1] for name in names for line in lines if name in line]


def test_gateways_find_all_that_they_read_before_any_request(target):
    with client_of(target, served_model_names=["ours"]) as http:
        text = http.get("/metrics").text
    samples = samples_of(text)
    for kind, names in READ_BY_GATEWAYS.items():
        for name in names:
            assert f"# TYPE vllm:{name} {kind}\n" in text
            series = f"vllm:{name}_bucket" if kind == "histogram" else f"vllm:{name}"
            assert {s.labels["model_name"] for s in samples if s.name == series} == {"ours"}
    [info] = [sample.labels for sample in samples if sample.name == "vllm:cache_config_info"]
    assert int(info["block_size"]) * int(info["num_gpu_blocks"]) >= 512


def test_stock_prestop_hooks_see_the_load_and_then_the_zero_that_they_wait_for(http):
    names = ["llamacpp:requests_processing", "llamacpp:requests_deferred"]
    names += ["vllm:num_requests_running", "vllm:num_requests_waiting"]
    endless = BODY | {"max_tokens": -1, "stream": True}
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(http.stream("POST", "/v1/completions", json=endless))
        wait_until(lambda: as_a_hook_reads(http, *names) == ["2", "1", "2.0", "1.0"])
    wait_until(lambda: as_a_hook_reads(http, *names) == ["0", "0", "0.0", "0.0"])


def test_llama_cpps_names_add_up_to_the_replies_timings(target, draft):
    with client_of(target, draft=str(draft), controls=FREE_ROWS) as http:
        http.get("/metrics")  # whose text must not be given again
        timings = [http.post("/v1/completions", json=BODY).json()["timings"] for _ in range(2)]
        values = {s.name: s.value for s in samples_of(http.get("/metrics").text)}
    theirs = {name.removeprefix("llamacpp:"): value for name, value in values.items()}
    for name, key in {
        "prompt_tokens_total": "prompt_n",
        "tokens_predicted_total": "predicted_n",
        "spec_decode_num_draft_tokens_total": "draft_n",
        "spec_decode_num_accepted_tokens_total": "draft_n_accepted",
    }.items():
        assert theirs[name] == sum(each[key] for each in timings) > 0
    assert theirs["predicted_tokens_seconds"] == pytest.approx(
        80 / theirs["tokens_predicted_seconds_total"]
    )
    assert theirs["prompt_tokens_seconds"] == pytest.approx(
        theirs["prompt_tokens_total"] / theirs["prompt_seconds_total"]
    )
    assert theirs["n_busy_slots_per_decode"] == 1
    assert theirs["n_decode_total"] == values["vllm:iteration_tokens_total_count"]
    # A reply's first token comes with its prompt's last.
    assert values["vllm:iteration_tokens_total_sum"] == theirs["prompt_tokens_total"] + 2 * 39


def test_a_scrape_is_logged_on_request(service, caplog):
    with listening(service, log_requests=True) as server:
        assert httpx.get(f"{server.url}/metrics").status_code == 200
    assert "GET /metrics 200" in caplog.text


def test_a_name_that_is_not_unicode_does_not_break_a_scrape():
    [sample] = samples_of(render([family("a", "A", 1, model_name='"\udcff"\n')]).decode())
    assert sample.labels == {"model_name": '"?"\n'}
