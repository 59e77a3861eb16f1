import contextlib
import json
import socket
import threading
from unittest import mock

import httpx
import pytest

from outrider.server.http import responder
from tests.support.running import listening, wait_until

ENDLESS = {"prompt": "the", "n_predict": -1, "ignore_eos": True}


@contextlib.contextmanager
def connection(url, body):
    address, content = httpx.URL(url), json.dumps(body)
    with socket.create_connection((address.host, address.port), timeout=30) as peer:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
        peer.sendall((head + content).encode())
        yield peer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["the", [5] * 90_000], ids=["decoding", "in prefill"])
def test_a_disconnect_frees_running_and_queued_requests(service, url, stream, prompt):
    scheduler, pages = service.loop.engine.scheduler, service.model.worker.pages
    with contextlib.ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(
                connection(url, ENDLESS | {"stream": stream, "prompt": prompt})
            )
        wait_until(lambda: (len(scheduler.running), len(scheduler.waiting)) == (2, 1))
        requests = [*scheduler.running, *scheduler.waiting]
    wait_until(lambda: scheduler.idle and pages.free == pages.size)
    assert [request.finish_reason for request in requests] == [None] * 3


@contextlib.contextmanager
def engine_held_up(service):
    forward, release = service.model.worker.forward, threading.Event()

    def late_forward(segments):
        release.wait()
        return forward(segments)

    with mock.patch.object(service.model.worker, "forward", late_forward):
        try:
            yield release
        finally:
            release.set()


def test_a_waiting_stream_is_kept_alive(service, http, monkeypatch):
    monkeypatch.setattr(responder, "KEEP_ALIVE_SECONDS", 0.01)
    with (
        engine_held_up(service),
        http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply,
    ):
        assert next(reply.iter_lines()) == ": keep-alive"


def test_a_long_wait_for_a_whole_reply_is_kept_alive_and_still_parses(service, http, monkeypatch):
    monkeypatch.setattr(responder, "SILENT_SECONDS", 0.01)
    monkeypatch.setattr(responder, "KEEP_ALIVE_SECONDS", 0.01)
    with (
        engine_held_up(service) as release,
        http.stream("POST", "/v1/completions", json={"prompt": "the"}) as reply,
    ):
        pieces = reply.iter_text()
        assert set(next(pieces)) == {"\n"}
        release.set()
        assert json.loads("".join(pieces))["object"] == "text_completion"


def test_a_failure_after_such_a_wait_does_not_pass_for_success(service, http, monkeypatch):
    monkeypatch.setattr(responder, "SILENT_SECONDS", 0.01)
    impossible = {"prompt": "the", "allowed_token_ids": [5], "logit_bias": [[5, False]]}
    with (
        engine_held_up(service) as release,
        http.stream("POST", "/v1/completions", json=impossible) as reply,
    ):
        release.set()
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


def test_a_disconnect_frees_every_choice_and_its_slot(service):
    scheduler, pages = service.loop.engine.scheduler, service.model.worker.pages
    with listening(service) as server:
        with connection(server.url, ENDLESS | {"n": 5, "prompt": ["a", "b"]}):
            wait_until(lambda: (len(scheduler.running), len(scheduler.waiting)) == (2, 8))
            assert server.state.admission.replies == 10
        wait_until(lambda: scheduler.idle and pages.free == pages.size)
        wait_until(lambda: server.state.admission.replies == server.state.admission.bytes == 0)


def test_a_full_queue_answers_429_until_it_has_room(service):
    with (
        listening(service, max_queued_requests=1) as server,
        httpx.Client(base_url=server.url) as http,
    ):
        with contextlib.ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(connection(server.url, ENDLESS))
            wait_until(lambda: server.state.admission.replies == 3)
            wait_until(lambda: len(service.loop.engine.scheduler.running) == 2)
            refusal = http.post("/v1/completions", json={"prompt": "the"})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert "queue is full" in refusal.json()["error"]["message"]
            assert http.get("/health").status_code == 200
            assert [slot["is_processing"] for slot in http.get("/slots").json()] == [True, True]
            assert http.get("/slots?fail_on_no_slot=1").status_code == 503
        wait_until(lambda: server.state.admission.replies == 0)
        assert http.post("/v1/completions", json={"prompt": "the"}).status_code == 200


def test_everything_answers_503_while_the_model_loads(service):
    with listening(None) as server, httpx.Client(base_url=server.url) as http:
        for path in ("/health", "/v1/health", "/v1/models", "/metrics", "/props"):
            assert http.get(path).status_code == 503
        error = http.get("/health").json()["error"]
        assert (error["code"], error["message"]) == (503, "Loading model")
        assert http.post("/v1/completions", json={"prompt": "the"}).status_code == 503
        server.state.open(service)
        assert http.get("/health").status_code == 200


def test_a_dead_engine_ends_streams_with_an_error_and_fails_the_health_check(service, http):
    assert http.get("/health").json() == {"status": "ok"}
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        service.model.worker.forward = lambda segments: 1 / 0
        *_, error, done = filter(None, lines)
    assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
    assert done == "data: [DONE]"
    assert http.get("/health").status_code == 503
    assert http.post("/v1/completions", json=ENDLESS).status_code == 500
