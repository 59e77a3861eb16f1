"""What gateways, autoscalers and preStop hooks read from /metrics."""

import contextlib
import socket
from http.client import HTTPResponse
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.server.exposition import Exposition, Histogram, HistogramText
from outrider.server.gate import Gate
from tests.support.running import FREE_ROWS, client_of, listening, wait_until

BODY = {"prompt": "the rider rides ahead", "max_tokens": 40, "seed": 1, "ignore_eos": True}
SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: a\r\nUser-Agent: Go-http-client/1.1\r\n\r\n"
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
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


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


@contextlib.contextmanager
def connected(service, **settings):
    with listening(service, **settings) as server:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        with socket.create_connection(address, timeout=60) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield connection


def answer_to(connection, request):
    connection.sendall(request)
    response = HTTPResponse(connection)
    response.begin()
    return response.status, set(response.headers), response.read()


def test_the_short_cut_answers_as_the_route_does_on_the_same_connection(service):
    unusual = SCRAPE.replace(b"User-Agent", b"X-Other")
    with (
        connected(service) as connection,
        mock.patch.object(Gate, "_key_in", return_value=None) as passed_the_gate,
    ):
        assert answer_to(connection, unusual)[0] == 200  # by now uvicorn has its date
        answers = [answer_to(connection, each) for each in (SCRAPE, unusual, SCRAPE)]
    assert passed_the_gate.call_count == 2
    shapes = [(*head, [s.name for s in samples_of(body.decode())]) for *head, body in answers]
    assert shapes[0] == shapes[1] == shapes[2]


def test_a_body_that_looks_like_a_scrape_is_only_a_body(service):
    head = f"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: {len(SCRAPE)}\r\n"
    with connected(service) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        assert answer_to(connection, SCRAPE)[0] == 400


def test_a_scrape_is_still_refused_while_loading_and_logged_on_request(service, caplog):
    with connected(None) as connection:
        assert answer_to(connection, SCRAPE)[0] == 503
    with connected(service, log_requests=True) as connection:
        assert answer_to(connection, SCRAPE)[0] == 200
    assert "GET /metrics 200" in caplog.text


def test_any_text_survives_as_a_label():
    name = 'C:\\new "model"\n{é}'
    out = Exposition(float, model_name=name)
    text = out.gauge("a", "A", 1, more=name) + out.counters("b_total", "B", "more", {name: 2})
    labels = {"model_name": name, "more": name}
    assert [(s.labels, s.value) for s in samples_of(text)] == [(labels, 1), (labels, 2)]


def test_buckets_include_their_bound_and_all_below():
    histogram = Histogram([1, 2])
    written = HistogramText(Exposition(float), "h", "H", histogram)
    assert {sample.value for sample in samples_of(written.text())} == {0}
    for value in (0.5, 1, 1.5, 7):
        histogram.observe(value)
    assert [(s.name, s.labels.get("le"), s.value) for s in samples_of(written.text())] == [
        ("h_bucket", "1.0", 2),
        ("h_bucket", "2.0", 3),
        ("h_bucket", "+Inf", 4),
        ("h_count", None, 4),
        ("h_sum", None, 10),
    ]
