"""Neither large requests nor unfinished ones keep others out."""

import contextlib
import json
import random
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest
from starlette.exceptions import HTTPException

from outrider.server.http import admission, connections, handler
from tests.support.running import listening, wait_until

SMALL = {"prompt": "the", "max_tokens": 1}


@contextlib.contextmanager
def peers(server, count, sent):
    address = "127.0.0.1", httpx.URL(server.url).port
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            sockets.append(stack.enter_context(socket.create_connection(address, 30)))
            sockets[-1].sendall(sent)
        yield sockets


def unfinished(size):
    head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"
    return head + b" " * size


def small_request(server):
    return httpx.post(f"{server.url}/v1/completions", json=SMALL, timeout=60)


def test_a_full_queue_still_takes_a_request_within_an_even_share():
    queue = admission.Admission()
    with queue.slot(4) as first, queue.slot(4) as second:
        first.hold_replies(100)
        second.hold_replies(2)
        with pytest.raises(HTTPException, match="429"):
            second.hold_replies(3)
    assert (queue.requests, queue.holders, queue.replies) == (0, 0, 0)


def test_what_the_queue_holds_stays_bounded():
    choices, queue, capacity, held = random.Random(0), admission.Admission(), 20, []
    for _ in range(3000):
        if held and choices.random() < 0.2:
            held.pop(choices.randrange(len(held))).close()
        with contextlib.suppress(HTTPException), contextlib.ExitStack() as request:
            slot = request.enter_context(queue.slot(capacity))
            slot.hold_body(choices.randrange(1 << 25))
            slot.hold_replies(choices.choice([1, 2, 5, 100]))
            held.append(request.pop_all())
        assert queue.holders == queue.requests == len(held) <= capacity
        assert queue.replies <= 100 + 5 * capacity
        assert queue.bytes <= 2 * admission.MAX_HELD_BYTES


def test_large_bodies_do_not_lock_out_a_small_one():
    queue = admission.Admission()
    with queue.slot(100) as first, queue.slot(100) as second:
        first.hold_body(admission.MAX_HELD_BYTES)
        with pytest.raises(HTTPException, match="256 MiB of request bodies"):
            second.hold_body(16 << 20)
        second.hold_body(1000)
        second.hold_body(100_000)
        assert (queue.replies, queue.bytes) == (2, admission.MAX_HELD_BYTES + 100_000)


def test_uploads_that_stop_take_no_slot_in_the_queue(service):
    with listening(service, max_queued_requests=0) as server, peers(server, 20, unfinished(1)):
        wait_until(lambda: server.state.admission.requests == 20)
        assert small_request(server).status_code == 200


def test_an_upload_that_stops_is_given_up(service, monkeypatch):
    monkeypatch.setattr(admission, "SILENCE_SECONDS", 0.05)
    with listening(service) as server, peers(server, 1, unfinished(1)) as [peer]:
        assert peer.recv(100).startswith(b"HTTP/1.1 408")
        wait_until(lambda: server.state.admission.requests == 0)


def test_the_oldest_upload_makes_room_for_a_new_one(service, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNFINISHED_BYTES", 1000)
    with listening(service) as server, peers(server, 2, unfinished(500)) as [oldest, _]:
        wait_until(lambda: server.state.admission.requests == 2)
        assert small_request(server).status_code == 200
        assert oldest.recv(100).startswith(b"HTTP/1.1 429")
        wait_until(lambda: server.state.admission.requests == 1)


@pytest.mark.parametrize("sent", [b"", b"POST /completion HT", unfinished(1)], ids=len)
def test_silent_connections_make_way_but_a_reply_does_not(service, monkeypatch, sent):
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "_OTHER_FILES", 0)
    endless = {"prompt": "the", "max_tokens": -1, "ignore_eos": True, "stream": True}
    with (
        listening(service, max_queued_requests=0) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=endless),
        peers(server, 10, sent) as [oldest, *_],
    ):
        assert small_request(server).status_code == 200
        with contextlib.suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
        wait_until(lambda: server.state.admission.replies == 1)


@pytest.mark.parametrize(
    ("soft", "hard", "raised", "most"),
    [
        (1024, 500_000, 5632, 5120),
        (1024, 1024, 1024, 512),
        (256, resource.RLIM_INFINITY, 5632, 5120),
    ],
)
def test_the_limit_on_open_files_is_raised_as_far_as_needed(monkeypatch, soft, hard, raised, most):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, limit: limits.append(limit))
    assert connections.most_connections(1024) == most
    assert limits[-1] == (raised, hard)


def test_a_small_request_passes_large_ones_that_are_being_tokenized(service, monkeypatch):
    encode, release, entered = service.model.tokenizer.encode, threading.Event(), []

    def slow_encode(text, *arguments):
        if len(text) > 1000:
            entered.append(text)
            release.wait()
        return encode(text[-9:], *arguments)

    monkeypatch.setattr(service.model.tokenizer, "encode", slow_encode)
    large = json.dumps(SMALL | {"prompt": ["a " * 50_000] * 6, "truncate_prompt_tokens": 2})
    with listening(service) as server, ThreadPoolExecutor(8) as clients:
        url = f"{server.url}/v1/completions"
        replies = [clients.submit(httpx.post, url, content=large, timeout=60) for _ in range(8)]
        try:
            wait_until(lambda: server.state.admission.holders == 8 and entered)
            assert small_request(server).status_code == 200
            assert len(entered) == 1
        finally:
            release.set()
        assert [reply.result().status_code for reply in replies] == [200] * 8


def test_a_body_for_which_memory_runs_out_gets_a_503(http, monkeypatch):
    monkeypatch.setattr(handler, "parse_body", mock.Mock(side_effect=MemoryError))
    response = http.post("/v1/completions", json=SMALL)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
