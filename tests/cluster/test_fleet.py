"""The ingress over real engines, without Ray."""

import asyncio
import json
import re
from contextlib import ExitStack

import httpx
import pytest

from outrider import SamplingParams
from outrider.cluster import client, fleet, replica
from outrider.cluster.protocol import ReplicaLostError
from outrider.cluster.replica import Replica
from outrider.sequence.request import EngineRequest
from tests.cluster.rig import ENDLESS, fleet_of, metric
from tests.support.running import FREE_ROWS, events_of, listening, serving, wait_until

MESSAGES = [{"role": "user", "content": "the herd"}]
SAMPLED = {"seed": 5, "max_tokens": 60, "ignore_eos": True, "temperature": 1}
TEXT = {"type": "string", "pattern": "^[a-z]{40}$"}
SCHEMA = {"type": "object", "properties": {"a": TEXT}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "cross", "parameters": SCHEMA}}
CALLING = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
REQUESTS = {
    "choices": ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "logprobs": 2, "echo": True}),
    "chat": ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "stop": "rider r"}),
    "tool": ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 200} | CALLING),
    "anthropic": ("/v1/messages", {"messages": MESSAGES}),
    "responses": ("/v1/responses", {"input": "the", "max_output_tokens": 60}),
    "llama.cpp": ("/completion", {"prompt": "the", "n_predict": 60}),
}
_OF_ONE_RUN = re.compile("id|.*_id|created.*|completed_at|timings|speculation|usage|tokens_cached")


@pytest.fixture(scope="module")
def services(long, draft):
    """They speculate differently, so their chunks end at different tokens."""
    common = {"threads": 1, "max_running_requests": 4}
    with (
        serving(long, draft=str(draft), controls=FREE_ROWS, **common) as first,
        serving(long, speculation="off", **common) as second,
    ):
        yield first, second


@pytest.fixture
def http(services, monkeypatch):
    monkeypatch.setattr(replica, "FEED_SECONDS", 0.05)
    monkeypatch.setattr(fleet, "RETRY_SECONDS", 0.01)
    with fleet_of(services) as http:
        yield http


def lasting(value):
    if isinstance(value, dict):
        return {key: lasting(each) for key, each in value.items() if not _OF_ONE_RUN.fullmatch(key)}
    return [*map(lasting, value)] if isinstance(value, list) else value


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_replayed_reply_equals_the_single_servers(services, http, name):
    route, fields = REQUESTS[name]
    with listening(services[0]) as single:
        expected = httpx.post(single.url + route, json=SAMPLED | fields).raise_for_status().json()
    for updates_before_death in (0, 1, 3):
        http.doom.append(updates_before_death)
        assert lasting(http.post(route, json=SAMPLED | fields).json()) == lasting(expected)
    assert metric(http, "outrider_replays_total", "outcome") == {"resumed": 3, "failed": 0}


def test_a_replayed_stream_keeps_its_id_and_its_one_tool_call(http):
    http.doom.append(4)
    route, fields = REQUESTS["tool"]
    events = events_of(http.post(route, json=SAMPLED | fields | {"stream": True}))
    assert len({(event["id"], event["created"]) for event in events}) == 1
    calls = [c for event in events for c in event["choices"][0]["delta"].get("tool_calls", ())]
    assert sum("id" in call for call in calls) == 1
    arguments = json.loads("".join(call["function"]["arguments"] for call in calls))
    assert len(arguments["a"]) == 40
    assert [len(remote.runs) for remote in http.remotes] == [1, 1]


def test_each_prompt_without_a_seed_gets_its_own_and_keeps_it(http):
    http.doom.append(9)
    fields = SAMPLED | {"seed": None, "prompt": ["the", "the"]}
    texts = [c["text"] for c in http.post("/v1/completions", json=fields).json()["choices"]]
    seeds = [request.params.seed for request in http.remotes[0].runs[0]]
    again = [
        http.post("/v1/completions", json=SAMPLED | {"prompt": "the", "seed": seed}).json()
        for seed in seeds
    ]
    assert texts == [reply["choices"][0]["text"] for reply in again]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("route", ["/props", "/v1/models"])
def test_the_model_is_described_as_by_one_server(services, http, route):
    with listening(services[0]) as single:
        expected = httpx.get(single.url + route).json()
    expected |= {"total_slots": 8} if route == "/props" else {}
    assert lasting(http.get(route).json()) == lasting(expected)


def test_a_bad_request_is_refused_and_not_replayed(http):
    early = http.post("/v1/completions", json={"prompt": "a", "guided_regex": "(", "stream": True})
    impossible = {"prompt": "the", "allowed_token_ids": [5], "logit_bias": [[5, False]]}
    late = http.post("/v1/completions", json=impossible)
    assert (early.status_code, late.status_code) == (400, 400)
    assert sum(len(remote.runs) for remote in http.remotes) == 1


def test_replies_never_move_between_fingerprints(services, long):
    with (
        serving(long, quantization="q4_0", threads=1) as other,
        fleet_of([services[1], other]) as http,
    ):
        replies = [http.post("/v1/completions", json={"prompt": "a"}).json() for _ in range(2)]
        served = [services[1].model.fingerprint, other.model.fingerprint]
        assert sorted(reply["system_fingerprint"] for reply in replies) == sorted(served)
        assert [len(remote.runs) for remote in http.remotes] == [1, 1]

        http.doom += [3, 3, 3]
        *_, last = events_of(http.post("/v1/completions", json=ENDLESS | {"stream": True}))
        assert last["error"]["type"] == "unavailable_error"
        stream = http.post("/v1/messages", json=SAMPLED | {"messages": MESSAGES, "stream": True})
        assert events_of(stream, "")[-1]["error"]["type"] == "overloaded_error"
        assert http.post("/v1/completions", json=ENDLESS).status_code == 503
        assert metric(http, "outrider_replays_total", "outcome") == {"resumed": 0, "failed": 3}


def test_a_reply_moves_only_to_a_context_that_can_hold_it(services, long):
    with serving(long, threads=1, max_model_len=64) as short:
        for tokens, status in ((40, 200), (200, 503)):
            with fleet_of([services[1], short]) as http:
                http.fleet.replicas[1].load += 1
                http.doom.append(10)
                body = SAMPLED | {"prompt": "the", "max_tokens": tokens}
                assert http.post("/v1/completions", json=body).status_code == status


def test_a_replica_that_is_overdue_gets_no_new_reply(http):
    http.remotes[0].silent = True
    http.fleet.replicas[0]._heard_at -= client.SILENCE_SECONDS
    for _ in range(2):
        assert http.post("/v1/completions", json={"prompt": "the"}).status_code == 200
    assert [len(remote.runs) for remote in http.remotes] == [0, 2]


def test_a_request_that_kills_replicas_does_not_get_them_all(services):
    with fleet_of([services[1]] * 5) as http:
        http.doom += [1] * 5
        assert "3 replicas were lost" in http.post("/v1/completions", json=ENDLESS).text
        assert sum(len(remote.runs) for remote in http.remotes) == 3


def test_a_silent_replica_loses_its_replies_and_may_come_back(http, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 1)
    body = SAMPLED | {"prompt": "the", "stream": True}
    expected = text_of(events_of(http.post("/v1/completions", json=body)))
    silent = next(remote for remote in http.remotes if not remote.runs)
    silent.silent = True
    assert text_of(events_of(http.post("/v1/completions", json=body))) == expected
    assert (len(silent.runs), len(http.fleet.replicas)) == (1, 1)
    assert sorted(metric(http, "outrider_replica_up").values()) == [0, 1]
    silent.silent = False
    wait_until(lambda: len(http.fleet.replicas) == 2)


def test_health_fails_from_the_last_engines_death_until_a_replacement(services, long):
    with serving(long, speculation="off", threads=1) as doomed, fleet_of([doomed]) as http:
        doomed.model.worker.forward = lambda segments: 1 / 0
        assert http.post("/v1/completions", json=ENDLESS).status_code == 503
        wait_until(lambda: http.get("/health").status_code == 503)
        assert metric(http, "outrider_replica_up") == {"0": 0}
        http.remotes[0].replica = Replica(services[1])
        wait_until(lambda: http.get("/health").status_code == 200)
        assert http.post("/v1/completions", json={"prompt": "the"}).status_code == 200


def test_limits_slots_and_metrics_span_the_replicas_and_disconnects_cancel(services):
    with fleet_of(services, max_queued_requests=0) as http:
        with ExitStack() as streams:
            body = ENDLESS | {"stream": True, "n": 4}
            for _ in range(2):
                streams.enter_context(http.stream("POST", "/v1/completions", json=body))
            wait_until(lambda: metric(http, "vllm:num_requests_running") == {"0": 4, "1": 4})
            slots = http.get("/slots").json()
            assert [slot["id"] for slot in slots if slot["is_processing"]] == [*range(8)]
            assert http.post("/v1/completions", json=body).status_code == 429
        wait_until(lambda: metric(http, "vllm:num_requests_running") == {"0": 0, "1": 0})
        assert [each.load for each in http.fleet.replicas.values()] == [0, 0]
        assert metric(http, "process_open_fds").keys() == {"0", "1"}
        families = re.findall(r"# TYPE (\S+)", http.get("/metrics").text)
        assert len(families) == len(set(families))


def test_a_replica_stops_working_for_an_ingress_that_has_gone(services, monkeypatch):
    monkeypatch.setattr(replica, "ABANDONED_SECONDS", 1)

    async def run_and_never_listen():
        alone, request = Replica(services[1]), EngineRequest([5], SamplingParams(ignore_eos=True))
        await alone.run((await alone.connect()).session, 0, [request], None)

    with pytest.raises(ReplicaLostError, match="not heard"):
        asyncio.run(run_and_never_listen())
    wait_until(lambda: not services[1].stats().running)


def test_stopping_ends_streams_with_an_error(http):
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        http.watching.cancel()
        *_, error, _ = filter(None, lines)
    assert "shutting down" in error


def test_the_page_sees_every_replica_and_a_replayed_replys_origins(services, http):
    http.doom.append(2)
    body = SAMPLED | {"messages": MESSAGES}
    spans = http.post("/page/reply", json=body | {"cache_salt": "s" * 32}).json()["spans"]
    assert all(remote.runs for remote in http.remotes)
    plain = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert "".join(span["text"] for span in spans) == plain["content"]
    assert {span["position"] for span in spans} == set(range(SAMPLED["max_tokens"]))
    engines = http.get("/page/state").json()["engines"]
    assert [bool(engines[number]["pass_seconds"]) for number in "01"] == [True, False]
