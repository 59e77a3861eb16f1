import contextlib
import json
import socket

import httpx
import pytest

from outrider.server import transport
from tests.support.running import wait_until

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
    scheduler, pages = service.loop.engine.scheduler, service.model.runner.pages
    with contextlib.ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(
                connection(url, ENDLESS | {"stream": stream, "prompt": prompt})
            )
        wait_until(lambda: (len(scheduler.running), len(scheduler.waiting)) == (2, 1))
        requests = [*scheduler.running, *scheduler.waiting]
    wait_until(lambda: scheduler.idle and pages.free == pages.size)
    assert [request.finish_reason for request in requests] == [None] * 3


def test_a_queued_stream_is_kept_alive(service, url, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    with connection(url, ENDLESS), connection(url, ENDLESS):
        wait_until(lambda: len(service.loop.engine.scheduler.running) == 2)
        with httpx.stream(
            "POST", f"{url}/v1/completions", json=ENDLESS | {"stream": True}
        ) as reply:
            assert next(reply.iter_lines()) == ": keep-alive"


def test_a_dead_engine_ends_streams_with_an_error_and_fails_the_health_check(service, http):
    assert http.get("/health").json() == {"status": "ok"}
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        service.model.runner.forward = lambda extensions: 1 / 0
        *_, error, done = filter(None, lines)
    assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
    assert done == "data: [DONE]"
    assert http.get("/health").status_code == 503
    assert http.post("/v1/completions", json=ENDLESS).status_code == 500
