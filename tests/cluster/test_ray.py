"""Real Ray clusters, on loopback."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import httpx
import psutil
import pytest

from outrider.cluster import loopback
from tests.cluster.rig import ENDLESS, metric
from tests.support.running import OUTRIDER, events_of, wait_until

pytestmark = pytest.mark.cluster

KEY = "a-key"
# What KubeRay's head does with `serveConfigV2`.
_HEAD = """
import signal, sys
import ray
from ray import serve
from outrider.cluster import application, loopback
loopback.start_cluster(2)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
serve.run(application.build({"model": sys.argv[1], "threads": 1}))
print("Cluster", ray.get_runtime_context().gcs_address, file=sys.stderr, flush=True)
signal.pause()
"""


def serve_command(model, replicas, address=None):
    flags = ["--port", 0, "--api-key", KEY, "--shutdown-timeout", 3, "--threads", 1]
    flags += ["--replicas", replicas, *(["--ray-address", address] if address else [])]
    return [*OUTRIDER, "serve", *map(str, [model, *flags])]


@contextlib.contextmanager
def started(command, announcement, log, **variables):
    """Gives the process, and the word that follows its announcement."""
    with (
        log.open("w") as output,
        psutil.Popen(command, stderr=output, env=os.environ | variables) as process,
    ):
        try:
            pattern = re.compile(rf"^{announcement} +(\S+)\n", re.MULTILINE)
            wait_until(lambda: pattern.search(log.read_text()) or process.poll() is not None, 200)
            assert process.poll() is None, log.read_text()
            yield process, pattern.search(log.read_text())[1]
        finally:
            if process.poll() is None:
                process.terminate()


def client(url):
    return httpx.Client(base_url=url, timeout=100, headers={"x-api-key": KEY})


def total(http, name):
    return sum(metric(http, name).values())


def replica_process(root, number):
    titles = {each: "".join(each.cmdline()) for each in living(root.children(recursive=True))}
    return next(each for each, title in titles.items() if f":replica-{number}" in title)


def living(processes):
    return [each for each in processes if each.is_running() and each.status() != "zombie"]


def assert_only_loopback(root):
    for process in living([root, *root.children(recursive=True)]):
        assert "dashboard/dashboard.py" not in "".join(process.cmdline())
        for connection in process.net_connections():
            address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
            assert address.is_loopback, (process.cmdline(), connection)


def assert_a_disconnect_cancels(http):
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
        wait_until(lambda: total(http, "vllm:num_requests_running") == 1)
    wait_until(lambda: metric(http, "vllm:request_success_total", "finished_reason")["abort"] == 1)


@pytest.fixture(scope="class")
def pair(long, tmp_path_factory):
    log = tmp_path_factory.mktemp("pair") / "log"
    with started(serve_command(long, 2), "Serving", log) as (process, url), client(url) as http:
        wait_until(lambda: total(http, "outrider_replica_up") == 2, 100)
        yield process, http


class TestALocalCluster:
    def test_it_stays_on_this_machine_and_wants_its_key(self, pair):
        process, http = pair
        assert_only_loopback(process)
        assert httpx.get(http.base_url.join("/v1/models")).status_code == 401

    def test_a_disconnect_cancels(self, pair):
        assert_a_disconnect_cancels(pair[1])

    def test_later_turns_find_their_prefix_on_either_replica(self, pair):
        def converse(number):
            messages, usages = [{"role": "system", "content": "the rider rides. " * 20}], []
            for _ in range(3):
                messages.append({"role": "user", "content": f"{number} of the herd cross " * 4})
                body = {"messages": messages, "max_tokens": 8}
                reply = pair[1].post("/v1/chat/completions", json=body).json()
                messages.append(reply["choices"][0]["message"])
                usages.append(reply["usage"])
            cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:]]
            return [n >= usage["prompt_tokens"] for n, usage in zip(cached, usages, strict=False)]

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(converse, range(12))) == [[True, True]] * 12
        assert min(metric(pair[1], "vllm:request_prompt_tokens_count").values()) >= 6

    def test_a_kill_during_20_streams_changes_nothing_and_is_made_good(self, pair):
        (process, http), begun = pair, Barrier(21, timeout=100)

        def body(number):
            return {"prompt": f"{number}", "seed": number, "max_tokens": 400, "ignore_eos": True}

        def streamed(number):
            request = body(number) | {"stream": True}
            with http.stream("POST", "/v1/completions", json=request) as reply:
                pieces = reply.iter_bytes()
                first = next(pieces)
                begun.wait()
                whole = httpx.Response(
                    200, headers=reply.headers, content=b"".join([first, *pieces])
                )
            return "".join(event["choices"][0]["text"] for event in events_of(whole))

        def alone(number):
            return http.post("/v1/completions", json=body(number)).json()["choices"][0]["text"]

        victim = replica_process(process, 0)
        with ThreadPoolExecutor(20) as pool:
            texts = pool.map(streamed, range(20))
            begun.wait()
            victim.kill()
            assert list(texts) == list(pool.map(alone, range(20)))
        replays = metric(http, "outrider_replays_total", "outcome")
        assert replays["resumed"] > replays["failed"] == 0
        wait_until(lambda: total(http, "outrider_replica_up") == 2, 100)

    def test_sigterm_drains_and_leaves_no_process(self, pair):
        process, http = pair
        children = process.children(recursive=True)
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
            process.terminate()
            wait_until(lambda: http.get("/health").status_code == 503)
            reply.read()
        assert "shutting down" in events_of(reply)[-1]["error"]["message"]
        assert process.wait(60) == 128 + signal.SIGTERM
        wait_until(lambda: not living(children))


@pytest.mark.parametrize(
    ("form", "message"), [("127.0.0.1:{}", "cannot join"), ("ray://127.0.0.1:{}", "HOST:PORT")]
)
def test_an_address_that_will_not_do_is_one_line(target, form, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = serve_command(target, 1, form.format(deaf.getsockname()[1]))
        [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert message in line


@pytest.fixture(scope="class")
def head(long, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, log = [sys.executable, "-c", _HEAD, long, str(port)], tmp_path_factory.mktemp("head")
    variables = loopback.SETTINGS | {"OUTRIDER_API_KEY": KEY}
    with started(command, "Cluster", log / "log", **variables) as (process, address):
        yield process, address, f"http://127.0.0.1:{port}"


class TestSomebodyElsesCluster:
    def test_the_application_serves_behind_serves_proxy(self, head):
        process, _, url = head
        with client(url) as http:
            wait_until(lambda: http.get("/health").status_code == 200)
            assert_only_loopback(process)
            assert httpx.get(f"{url}/v1/models").status_code == 401
            assert http.post("/v1/completions", json={"prompt": []}).status_code == 400
            stream = http.post("/v1/completions", json={"prompt": "the", "stream": True})
            assert events_of(stream)[-1]["choices"][0]["finish_reason"]
            assert_a_disconnect_cancels(http)

    def test_the_command_joins_it_and_takes_away_only_its_own(self, head, target, tmp_path):
        root, address, their_url = head
        theirs, command = replica_process(root, 0), serve_command(target, 1, address)
        with (
            started(command, "Serving", tmp_path / "log", **loopback.SETTINGS) as (_, url),
            client(url) as http,
        ):
            assert http.post("/v1/completions", json={"prompt": "the"}).status_code == 200
            [ours] = [
                each for each in root.children(True) if ":outrider-" in "".join(each.cmdline())
            ]
        wait_until(lambda: living([ours, theirs]) == [theirs])
        assert httpx.get(f"{their_url}/health").status_code == 200

    def test_a_model_that_no_replica_can_load_ends_the_command(self, head, tmp_path):
        command, variables = serve_command(tmp_path / "gone", 1, head[1]), loopback.SETTINGS
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        assert re.match("error: no replica could start: .*gone", result.stderr.splitlines()[-1])
