"""Grammars run in processes that can be ended, and the engine does not wait for a slow one."""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from outrider import RequestError
from outrider.engine import scheduler
from outrider.structured_output import constraint
from outrider.structured_output.compiler import GrammarCompiler, SlowGrammarError
from outrider.structured_output.connection import Connection
from outrider.structured_output.source import GrammarSource
from tests.structured_output import languages
from tests.support.running import FREE_ROWS, client_of, wait_until

WORDS = ["".join(letters) for letters in itertools.product("abcdefghijklm", repeat=3)][:2000]
# After "x7", llguidance follows a billion forced characters in one call.
SPINS = "[xy](7(a{1000}){1000000}|c[0-9]{20})"
LIST = {"grammar": 'root ::= item ("," item){5}\nitem ::= "(" item ")" | [a-c]+ "the herd"'}


@pytest.fixture(scope="module")
def http(target, draft):
    with client_of(target, draft=str(draft), speculation="fixed") as client:
        yield client


@pytest.fixture
def usual_wait_budget(monkeypatch):
    monkeypatch.setattr(constraint, "OWN_WAIT_SECONDS", 0.002)


def post(http, **fields):
    return http.post(
        "/v1/completions", json={"prompt": "the", "max_tokens": 40, "seed": 1} | fields
    )


def choices(http, **fields):
    response = post(http, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def fork_server(http):
    return http.service._grammars._fork_server._process


def workers(http):
    return set(living_in_group(fork_server(http).pid)) - {fork_server(http).pid}


def living_in_group(leader):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z" and int(group) == leader:
                found.append(int(path.parent.name))
    return found


@pytest.mark.parametrize(
    "fields",
    [
        LIST | {"n": 3, "logprobs": 1, "echo": True},
        LIST | {"prompt": ["the", "a herd"], "speculation": "off", "cache_prompt": False, "n": 2},
        {"guided_regex": "[0-9]{4}", "max_tokens": 4, "n": 2},
        {"guided_choice": ["a", "b"], "n": 4},
    ],
)
def test_late_answers_change_no_reply(http, monkeypatch, fields):
    expected, dice, wait = choices(http, **fields), random.Random(0), Connection.wait
    for share in (0.2, 0.7):

        def sometimes_late(self, query, seconds, share=share):
            return dice.random() > share and wait(self, query, seconds)

        monkeypatch.setattr(Connection, "wait", sometimes_late)
        assert choices(http, **fields) == expected
    wait_until(lambda: not workers(http))


def test_late_answers_change_no_reply_with_second_choices(http, target, draft, monkeypatch):
    fields = {"guided_regex": "[a-d]{60}", "n": 4, "logprobs": 1}
    expected, dice, wait, kept = choices(http, **fields), random.Random(0), Connection.wait, []
    monkeypatch.setattr(Connection, "wait", lambda *own: dice.random() > 0.05 and wait(*own))
    with client_of(target, draft=str(draft), controls=FREE_ROWS) as hedging:
        hedging.service.observe(lambda step: kept.extend(s.kept_leaf for s in step.scheduled))
        assert choices(hedging, **fields) == expected
    assert any(kept)


def test_late_answers_change_no_reply_that_is_preempted(http, target, monkeypatch):
    fields = {"guided_regex": "[a-z ]{300}", "max_tokens": 70, "n": 5, "logprobs": 1}
    expected, dice, wait = choices(http, **fields), random.Random(0), Connection.wait
    monkeypatch.setattr(Connection, "wait", lambda *given: dice.random() > 0.3 and wait(*given))
    with client_of(target, kv_cache_tokens=160) as cramped:
        assert choices(cramped, **fields) == expected
        assert re.search(r"preemptions_total\S* [1-9]", cramped.get("/metrics").text)
        wait_until(lambda: not workers(cramped))


def test_others_are_served_while_a_worker_is_stuck(http, usual_wait_budget, monkeypatch):
    fields = {"guided_regex": "[0-9]{30}", "n": 2}
    expected, stopped, commit = choices(http, **fields), [], constraint.Constraint.commit

    def stop_the_worker_once(self, token):
        if not stopped:
            stopped.append(self._connection._process_id.answer)
            os.kill(stopped[0], signal.SIGSTOP)
        commit(self, token)

    monkeypatch.setattr(constraint.Constraint, "commit", stop_the_worker_once)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(choices, http, **fields)
        wait_until(lambda: stopped)
        try:
            assert choices(http)
            assert choices(http, **fields) == expected
            assert not stuck.done()
            wait_until(lambda: os.getpriority(os.PRIO_PROCESS, stopped[0]) >= 10)
        finally:
            os.kill(stopped[0], signal.SIGCONT)
        assert stuck.result() == expected


def test_a_quick_grammar_passes_several_that_are_slow_to_compile(http, monkeypatch):
    compiler, release, held = http.service._grammars, threading.Event(), []
    check = compiler._check

    def slowly(source, quick):
        if "slow" in str(source.parts):
            if quick:
                held.append(source)
                raise SlowGrammarError
            release.wait()
        return check(source, quick)

    monkeypatch.setattr(compiler, "_check", slowly)
    with ThreadPoolExecutor(8) as clients:
        slow = [clients.submit(choices, http, guided_regex="slow") for _ in range(8)]
        try:
            wait_until(lambda: len(held) == 8)
            assert choices(http, guided_regex="quick")[0]["text"] == "quick"
        finally:
            release.set()
        assert {each.result()[0]["text"] for each in slow} == {"slow"}


def test_a_grammar_that_spins_fails_alone_and_names_the_limit(http, usual_wait_budget):
    response = post(http, guided_regex=SPINS, logit_bias=[["7", 100]], speculation="off")
    assert response.status_code == 400
    assert "2 s of processor time for one token" in response.text
    assert choices(http, **LIST)


def test_a_draft_that_ends_the_worker_harms_no_reply(http, monkeypatch):
    fields = LIST | {"n": 2}
    expected, asked = choices(http, speculation="off", **fields), itertools.count()
    ask = Connection.ask_about_draft

    def fatal_draft(self, *arguments):
        if next(asked) == 20:
            os.kill(self._process_id.answer, signal.SIGKILL)
        return ask(self, *arguments)

    monkeypatch.setattr(Connection, "ask_about_draft", fatal_draft)
    assert choices(http, **fields) == expected
    assert next(asked) > 20


def test_requests_beyond_the_limit_on_workers_wait_their_turn(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_CALLS_WITH_GRAMMARS", 1)
    at_once, started, start = [], [], Connection._start

    def counted_start(self):
        at_once.append(1 + sum(other.channel is not None for other in started))
        started.append(self)
        start(self)

    monkeypatch.setattr(Connection, "_start", counted_start)
    with client_of(target, max_running_requests=1) as http, ThreadPoolExecutor(3) as pool:
        fields = {"guided_regex": "[0-9]{200}", "max_tokens": 200}
        assert len(list(pool.map(lambda _: choices(http, **fields), range(3)))) == 3
        process = fork_server(http)
    assert set(at_once) == {1}
    assert process.wait(30) is not None


def test_a_long_reply_gives_its_worker_to_a_new_request_and_goes_on_unchanged(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_CALLS_WITH_GRAMMARS", 1)
    fields = {"guided_regex": "[0-9]{300}", "max_tokens": 300, "speculation": "off"}
    with client_of(target, max_running_requests=1) as http, ThreadPoolExecutor(2) as pool:
        expected, engine = choices(http, **fields), http.service.loop.engine
        forward, newcomers = http.service.model.worker.forward, []

        def forward_once_a_newcomer_waits(segments):
            if not newcomers:
                newcomers.append(pool.submit(choices, http, guided_regex="new"))
                wait_until(lambda: http.service.loop._arrivals)
            return forward(segments)

        monkeypatch.setattr(http.service.model.worker, "forward", forward_once_a_newcomer_waits)
        assert choices(http, **fields) == expected
        assert newcomers[0].result(0)[0]["text"] == "new"
        assert engine.scheduler.preemptions == 1


def test_a_lost_fork_server_is_replaced(http):
    expected = choices(http, **LIST)
    fork_server(http).kill()
    fork_server(http).wait()
    assert choices(http, **LIST) == expected


def test_workers_start_as_on_macos_too(http, monkeypatch):
    expected = choices(http, **LIST)
    monkeypatch.setattr("outrider.structured_output.fork_server.AWAITS_RECEIPT", True)
    http.service._grammars._fork_server.close()
    assert choices(http, **LIST) == expected
    assert http.service._grammars._fork_server._control.gettimeout() > 0


STUCK_SERVER = """
import os, signal
from outrider.structured_output.source import GrammarSource
from outrider.structured_output.compiler import GrammarCompiler
from tests.structured_output.languages import END, PIECES, encode

compiler = GrammarCompiler(PIECES, [], [END], encode)
[reply] = compiler.compile(GrammarSource("start: /[ab]+/", {}, "grammar"), None, 1)
reply.wait()
os.kill(reply._connection._process_id.answer, signal.SIGSTOP)
print(compiler._fork_server._process.pid, flush=True)
signal.pause()
"""


def test_no_process_outlives_a_server_that_is_killed():
    # The fork server has to import the tests' tokenizer too, and never does so from its folder.
    command, path = [sys.executable, "-c", STUCK_SERVER], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | path) as server:
        try:
            leader = int(server.stdout.readline())
            assert len(living_in_group(leader)) >= 2
        finally:
            server.kill()
    wait_until(lambda: not living_in_group(leader))


def test_the_largest_worker_is_ended_when_memory_passes_the_limit(monkeypatch):
    monkeypatch.setattr("outrider.structured_output.fork_server.MAX_BYTES", 8 << 20)
    compiler = GrammarCompiler(languages.PIECES, [], [languages.END], languages.encode)
    with contextlib.closing(compiler):
        source = GrammarSource("start: /[xy](7a{50000}|c)/", {}, "grammar")
        [small], [large] = (compiler.compile(source, None, 1) for _ in range(2))
        assert small.wait()
        for token in b"x7":
            large.commit(token)
        assert large.wait()
        wait_until(lambda: len(living_in_group(compiler._fork_server._process.pid)) == 2)
        large.commit(ord("a"))
        assert large.wait()
        with pytest.raises(RequestError, match="of memory"):
            large.mask()
        small.commit(ord("x"))
        assert small.wait()
        assert int.from_bytes(small.mask(), "little") >> ord("c") & 1


def test_a_rule_may_end_in_what_also_follows_it(http):
    grammar = 'root ::= node\nnode ::= "(" node? ")" gap "\\n"\ngap ::= "\\n"*'
    for choice in choices(http, grammar=grammar, n=4, logit_bias=[["(", -100]]):
        assert re.fullmatch(r"\(+(\)\n+)+", choice["text"])


def test_large_grammars_work(http):
    assert choices(http, guided_choice=WORDS)[0]["text"] in WORDS
    properties = {word: {"type": "boolean"} for word in WORDS[:700]}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    [choice] = choices(http, json_schema=schema, max_tokens=200, logit_bias=[["}", -3]])
    assert json.loads(choice["text"]).keys() <= properties.keys()
    replies = choices(http, guided_regex="(a{100}){1000}", n=16, max_tokens=4)
    assert {letter for reply in replies for letter in reply["text"]} == {"a"}
