"""What coding agents send, in Responses and Anthropic's messages. tests/agents runs the agents."""

import asyncio
import json
import logging
from itertools import pairwise

import anthropic
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from outrider.server.dialects import tools
from outrider.server.dialects.responses.tools import InputReader
from outrider.server.dialects.store import ResponseStore, StoredResponse
from outrider.server.http import responder
from tests.support.checkpoints import write_folder
from tests.support.running import events_of, listening, serving
from tests.support.speech import TEMPLATES

CONTEXT = 2048
USER = {"role": "user", "content": "the"}
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
RIDE = {"type": "function", "name": "ride", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /.*/ "\\n")+'}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("agent"), max_position_embeddings=CONTEXT)
    with serving(folder, chat_template=TEMPLATES["Hermes"]) as service:
        yield service


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(autouse=True)
def _short_replies(say):
    say("So.")


def streamed(http, **fields):
    events = events_of(http.post("/v1/responses", json=fields | {"stream": True}), terminator="")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def test_hosted_tools_are_skipped_with_one_line(http, prompts, caplog):
    tools._log_once.cache_clear()
    hosted = [{"type": "web_search"}, {"type": "tool_search"}, {"type": "mcp", "server_label": "a"}]
    searched = {"type": "web_search_call", "id": "a", "status": "completed"}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            body = {"input": [USER, searched], "tools": [RIDE, *hosted]}
            assert http.post("/v1/responses", json=body).status_code == 200
    [line] = caplog.messages
    assert "'mcp', 'tool_search', 'web_search'" in line
    assert ("ride" in prompts[0], "search" in prompts[0]) == (True, False)


def test_a_call_names_its_namespace_and_comes_back(client, say, prompts):
    spaces = [{"type": "namespace", "name": n, "description": "D", "tools": [RIDE]} for n in "ab"]
    ask = {"model": "m", "tools": [RIDE, *spaces], "store": False}
    say(made := call("b.ride", to="x"))
    [item] = client.responses.create(input=[USER], **ask).output
    assert (item.type, item.name, item.namespace) == ("function_call", "ride", "b")
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "done"}
    choice = {"type": "function", "name": "ride", "namespace": "a"}
    say(call("a.ride"))
    [forced] = client.responses.create(input=[USER, item, result], tool_choice=choice, **ask).output
    assert forced.namespace == "a"
    assert made in prompts[1]


def test_a_custom_tool_gets_plain_text_that_fits_its_grammar(http, say, prompts):
    text = '+a "b"\n+\t\\\n'
    say(made := call("patch", input=text))
    events = streamed(http, input=[USER], tools=[PATCH])
    parsed = [*map(TypeAdapter(ResponseStreamEvent).validate_python, events)]
    deltas = [event.delta for event in parsed if event.type.endswith("call_input.delta")]
    [item] = events[-1]["response"]["output"]
    assert (item["type"], item["input"], "".join(deltas)) == ("custom_tool_call", text, text)
    assert len(deltas) > 1

    say(call("patch", input="-a\n"))
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "done"}
    body = {"input": [USER, item, result], "tools": [PATCH], "max_output_tokens": 80}
    assert http.post("/v1/responses", json=body).json()["output"][0]["input"].startswith("+")
    assert made in prompts[1]


@given(st.text(), st.booleans(), st.lists(st.integers(0, 60)))
def test_a_custom_tools_text_is_read_however_its_json_is_cut(text, escaped, cuts):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped), InputReader()
    places = [0, *sorted(cuts), len(arguments) + 60]
    read = "".join(reader.read(arguments[a:b]) for a, b in pairwise(places))
    assert json.loads(json.dumps(read)) == text


def test_a_tool_that_the_client_finds_leaves_the_prefix_alone(http, say, prompts):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    say(call("tool_search", to="x"))
    [item] = http.post("/v1/responses", json={"input": [USER], "tools": [search]}).json()["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"to": "x"})
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [RIDE]}
    say(call("ride"))
    reply = http.post("/v1/responses", json={"input": [USER, item, found], "tools": [search]})
    assert reply.json()["output"][0]["name"] == "ride"
    assert prompts[1].startswith(prompts[0])
    assert '"name": "ride"' in prompts[1]


def test_a_waiting_stream_gets_events(http, service, monkeypatch):
    run = service.run

    async def late(requests):
        await asyncio.sleep(0.3)
        async for outputs in run(requests):
            yield outputs

    monkeypatch.setattr(service, "run", late)
    monkeypatch.setattr(responder, "KEEP_ALIVE_SECONDS", 0.01)
    kinds = [event["type"] for event in streamed(http, input="the")]
    assert kinds.count("response.in_progress") > 2
    assert kinds[-1] == "response.completed"


@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT])
def test_an_overflow_is_told_in_each_clients_terms(http, length):
    messages = [{"role": "user", "content": "7" * length}]
    failed = streamed(http, input=messages)[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert http.post("/v1/responses", json={"input": messages}).status_code == 400

    error = http.post("/chat/completions", json={"messages": messages}).json()["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", CONTEXT)
    assert (tokens := error["n_prompt_tokens"]) > CONTEXT
    error = http.post("/v1/messages", json={"messages": messages}).json()["error"]
    assert error["message"] == f"prompt is too long: {tokens} tokens > {CONTEXT - 1} maximum"


def test_a_stored_response_is_continued_read_and_deleted(client, say, prompts):
    say("<think>Hm.</think>\n\nOne.")
    first = client.responses.create(model="m", input="the", instructions="OLD")
    with client.responses.stream(model="m", input="herd", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    whole = [USER, *first.output, {"role": "user", "content": "herd"}]
    client.responses.create(model="m", input=whole)
    referring = [USER, *({"type": "item_reference", "id": i.id} for i in first.output), whole[-1]]
    client.responses.create(model="m", input=referring)
    assert prompts[1] == prompts[2] == prompts[3]
    assert ("OLD" in prompts[1], "<think>Hm.</think>One." in prompts[1]) == (False, True)

    assert client.responses.retrieve(first.id) == first
    Response.model_validate(client.responses.retrieve(second.id).to_dict())
    listed = client.responses.input_items.list(second.id, order="asc", limit=1)
    assert [item.type for item in listed] == ["message", "reasoning", "message", "message"]

    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match="not found") as failure:
        client.responses.create(model="m", input="a", previous_response_id=first.id)
    assert failure.value.code == "previous_response_not_found"
    counted = client.responses.input_tokens.count(input="a", previous_response_id=second.id)
    third = client.responses.create(model="m", input="a", previous_response_id=second.id)
    assert prompts[-1].startswith(prompts[1])
    assert counted.input_tokens == third.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(client.responses.create(model="m", input="a", store=False).id)


def test_a_stored_conversation_keeps_no_images_and_goes_on_without_input(http, prompts):
    image = {"type": "input_image", "image_url": "A" * 1000}
    items = [USER, {"type": "function_call_output", "output": [image]}, {"type": "program"}]
    first = http.post("/v1/responses", json={"input": items}).json()["id"]
    assert "AAA" not in http.get(f"/v1/responses/{first}/input_items").text
    assert http.post("/v1/responses", json={"previous_response_id": first}).status_code == 200
    assert prompts[1].startswith(prompts[0])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [{"type": "function_call_ouput", "output": "a"}]}, "must be a whole"),
        ({"tools": [{"type": "web_search"}] * 513}, "at most 512"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [RIDE] * 513}]}, "limit of 512"),
        ({"dry_sequence_breakers": json.dumps([[]] * 50_000)}, "at most 256 characters"),
        ({"input": None}, "input is required"),
    ],
)
def test_a_slip_or_an_excess_is_still_refused(http, fields, cause):
    reply = http.post("/v1/responses", json={"input": "the"} | fields).json()
    assert cause in reply["error"]["message"]


def test_another_key_finds_nothing_stored(service):
    with listening(service, api_keys=["a", "b"]) as server:

        def send(key, method, path="", **body):
            url, headers = f"{server.url}/v1/responses{path}", {"x-api-key": key}
            return httpx.request(method, url, headers=headers, json=body or None)

        made = send("a", "POST", input="the").json()
        path, reference = f"/{made['id']}", {"id": made["output"][0]["id"]}
        for key, found, continued in [("c", 401, 401), ("b", 404, 400), ("a", 200, 200)]:
            bodies = {"input": "a", "previous_response_id": made["id"]}, {"input": [reference]}
            assert {send(key, "POST", **body).status_code for body in bodies} == {continued}
            reads = ("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)
            assert {send(key, *each).status_code for each in reads} == {found}


def test_a_full_store_drops_the_least_used_of_the_fullest_key():
    entry = StoredResponse(b"a" * 1000, b"")
    store = ResponseStore(max_bytes=4 * entry.size)
    store.put(0, "quiet", entry)
    for number in range(10):
        store.put(1, str(number), entry)
        store.get(1, "0")
    assert [name for name in map(str, range(10)) if store.get(1, name)] == ["0", "8", "9"]
    assert store.get(0, "quiet")


def test_the_billing_line_is_no_part_of_the_prompt(http, prompts):
    for nonce in ("1a", "2b"):
        line = f"x-anthropic-billing-header: cch={nonce};"
        for system in (
            [{"type": "text", "text": line}, {"type": "text", "text": "Be."}],
            f"{line}\nBe.",
        ):
            http.post("/v1/messages", json={"system": system, "messages": [USER]})
    http.post("/v1/messages", json={"system": "Be.", "messages": [USER]})
    assert prompts == prompts[-1:] * 5


def test_claude_codes_sessions_share_a_prefix_and_its_users_do_not(http):
    def cached(device, session):
        name = json.dumps({"device_id": device, "session_id": session}, separators=(",", ":"))
        body = {"messages": [USER], "metadata": {"user_id": name}}
        return bool(http.post("/v1/messages", json=body).json()["usage"]["cache_read_input_tokens"])

    assert [cached("a", "1"), cached("a", "2"), cached("b", "1")] == [False, True, False]


def test_deferred_tools_are_described_where_they_are_found(url, say, prompts):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    find, ride, wait = ({"name": name, "input_schema": SCHEMA} for name in ("find", "ride", "wait"))
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    ask = {"model": "m", "max_tokens": 80, "tools": [find, ride | {"defer_loading": True}, hosted]}

    def turn(role, **block):
        return {"role": role, "content": [block]}

    found = [{"type": "tool_reference", "tool_name": "ride"}]
    turns = [
        USER,
        turn("assistant", type="server_tool_use", id="s", name="web_search", input={}),
        turn("assistant", type="tool_use", id="t", name="find", input={}),
        turn("user", type="tool_result", tool_use_id="t", content=found),
        turn("system", type="tool_addition", tool={"type": "tool_definition", "definition": wait}),
    ]
    client.messages.create(messages=turns[:1], **ask)
    for name in ("ride", "wait"):
        say(call(name))
        assert client.messages.create(messages=turns, **ask).content[0].name == name
        assert (name in prompts[0], f'"name": "{name}"' in prompts[1]) == (False, True)
    assert prompts[1].startswith(prompts[0])

    turns.append(
        turn("system", type="tool_removal", tool={"type": "tool_reference", "name": "wait"})
    )
    assert client.messages.create(messages=turns, **ask).content[0].name != "wait"


def test_chat_has_deferred_tools_too(http, prompts):
    tools = [
        {"function": {"name": name, "defer_loading": name == "ride"}} for name in ("find", "ride")
    ]
    found = {"role": "tool", "content": [{"type": "tool_reference", "name": "ride"}] * 2}
    for messages in ([USER], [USER, found]):
        http.post("/v1/chat/completions", json={"messages": messages, "tools": tools})
    assert [prompt.count('"name": "ride"') for prompt in prompts] == [0, 1]


def test_an_image_or_file_in_the_history_becomes_a_line(http, prompts):
    def user(*parts):
        return {"role": "user", "content": list(parts)}

    image, answer = {"type": "image", "source": {}}, {"role": "assistant", "content": "So."}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    output = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_file"}]}
    tool = {"role": "tool", "tool_call_id": "c", "content": [{"type": "image_url"}]}
    cases = [
        ("/v1/messages", "messages", [USER, answer, user(result)]),
        ("/v1/messages", "messages", [USER, answer, user(result | {"content": "a"}, image)]),
        ("/v1/messages", "messages", [user({"type": "document"}), answer, USER]),
        ("/v1/responses", "input", [USER, answer, output]),
        ("/v1/responses", "input", [user({"type": "input_image"}), USER]),
        ("/v1/chat/completions", "messages", [USER, answer, tool]),
        ("/v1/chat/completions", "messages", [USER | {"images": ["AAAA"]}, answer, USER]),
    ]
    for route, field, turns in cases:
        assert http.post(route, json={field: turns}).status_code == 200, turns
    assert [prompt.count("You cannot see") for prompt in prompts] == [1] * len(cases)
