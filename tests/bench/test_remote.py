"""Another server as a contender, against mocks on loopback."""

import itertools
import json
import socket
from types import SimpleNamespace

import pytest

from outrider import ConfigError, SamplingParams
from outrider.bench import remote
from outrider.bench.cases import Case
from outrider.bench.endpoint import Endpoint, RemoteServerError
from outrider.bench.remote import RemoteContender, served_model

PARAMS = SamplingParams(max_tokens=7, temperature=0, seed=0, top_k=5)
CHAT = Case([{"role": "user", "content": "hello"}], [])


def contender(mock, key_variable=None):
    return RemoteContender(Endpoint(mock.url, key_variable), "mock", PARAMS)


def test_the_rate_comes_from_usage_and_starts_at_the_first_text(mock, monkeypatch):
    one_second_an_event = SimpleNamespace(perf_counter=itertools.count(100).__next__)
    monkeypatch.setattr(remote, "time", one_second_an_event)
    [reply] = contender(mock).run([CHAT]).replies
    assert (reply.text, reply.tokens) == ("one two three four five six seven", 7)
    assert (reply.seconds, reply.rate) == (5, 6 / 3)


def test_the_prefill_rate_counts_the_servers_own_prompt_tokens(mock, monkeypatch):
    monkeypatch.setattr(remote, "time", SimpleNamespace(perf_counter=itertools.count(1).__next__))
    case = Case(CHAT.content, [0] * 40)
    assert contender(mock).run([case]).prefill_rate == 40 / 2
    mock.answer = lambda body: mock.stream([*mock.events(), {"usage": {"prompt_tokens": 80}}])
    assert contender(mock).run([case]).prefill_rate == 80 / 2


def test_a_reply_in_one_piece_has_no_decode_rate(mock):
    mock.answer = lambda body: mock.stream(mock.events(["all at once"]))
    assert contender(mock).run([CHAT]).rate == 0


def test_requests_carry_the_chosen_sampling_and_a_salt_each(mock):
    contender(mock).run([CHAT, Case("raw", [])])
    chat, raw = sorted(mock.requests, key=lambda body: body["path"])
    assert (chat["path"], chat["messages"]) == ("/v1/chat/completions", CHAT.content)
    assert (raw["path"], raw["prompt"]) == ("/v1/completions", "raw")
    assert (chat["max_tokens"], chat["temperature"], chat["top_k"]) == (7, 0, 5)
    assert "min_p" not in chat
    assert chat["cache_salt"] != raw["cache_salt"]


def test_the_models_defaults_are_sent_unless_a_flag_replaces_them(mock):
    server = contender(mock)
    server.follow({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1})
    server.run([CHAT])
    sent = [
        mock.requests[0][key] for key in ("temperature", "top_k", "top_p", "repetition_penalty")
    ]
    assert sent == [0, 5, 0.8, 1.1]


def test_a_strict_server_is_not_sent_the_cache_fields(mock):
    usual = mock.answer
    mock.answer = lambda body: (400, "text/plain", "no") if "cache_salt" in body else usual(body)
    server = contender(mock)
    server.try_out(chat=True)
    assert server.run([CHAT]).replies[0].tokens == 7


def test_the_key_is_sent_only_when_named_and_is_never_shown(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    mock.answer = lambda body: (401, "application/json", json.dumps({"error": "bad made-up"}))
    with pytest.raises(RemoteServerError, match=r"401: bad \[key\]; .* --against-key-env"):
        contender(mock, "OPENAI_API_KEY").try_out(chat=True)
    with pytest.raises(RemoteServerError):
        contender(mock).try_out(chat=True)
    assert mock.keys == ["Bearer made-up", None]
    with pytest.raises(ConfigError, match="must name an environment variable"):
        contender(mock, "made-up")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda m: (404, "application/json", '{"error": {"message": "no\\nmodel"}}'), ": no model"),
        (lambda m: (200, "application/json", '{"choices": []}'), "did not stream"),
        (lambda m: m.stream(m.events()[:-1]), "sent no usage"),
        (lambda m: m.stream(m.events(tokens=0)), "sent no usage"),
        (lambda m: m.stream(m.events()[:2], ending=""), "broke off its reply"),
        (lambda m: m.stream(m.events()[:2], ending='data: {"cho'), "broken JSON"),
        (lambda m: m.stream([{"error": {"message": "full"}}]), "failed in mid-reply: full"),
    ],
)
def test_a_faulty_server_is_found_by_the_trial(mock, answer, message):
    mock.answer = lambda body: answer(mock)
    with pytest.raises(RemoteServerError, match=f"^{mock.url}/v1 .*{message}"):
        contender(mock).try_out(chat=True)


def test_a_failure_in_a_batch_reaches_the_caller(mock):
    mock.answer = lambda body: (503, "text/plain", "busy")
    with pytest.raises(RemoteServerError, match="503: busy"):
        contender(mock).run([CHAT, CHAT])


def test_a_port_where_nothing_listens_is_unreachable():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(RemoteServerError, match="cannot be reached"):
            Endpoint(f"127.0.0.1:{held.getsockname()[1]}").get("models")


def test_the_model_is_the_only_one_or_ours(mock):
    assert served_model(Endpoint(mock.url), "ours") == "mock"
    mock.models = ["a", "ours"]
    assert served_model(Endpoint(mock.url), "ours") == "ours"
    with pytest.raises(RemoteServerError, match=r"2 models \(a, ours\); name one"):
        served_model(Endpoint(mock.url), "other")


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_a_url_may_name_the_host_or_a_route(mock, path):
    assert Endpoint(mock.url + path).url == f"{mock.url}/v1"


@pytest.mark.parametrize("url", ["", "ftp://{}", "http://me:word@{}", "http://{}x", "{}/?key=1"])
def test_a_bad_url_is_refused(mock, url):
    with pytest.raises(ConfigError, match="--against"):
        Endpoint(url.format(mock.url.removeprefix("http://")))
