"""Ollama's API, through its own client."""

import json

import jsonschema
import ollama
import pytest

from outrider.server.http import responder
from tests.server.test_structure import ARGUMENTS, CALL, SCHEMA
from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, client_of
from tests.support.speech import TEMPLATES, make_say

USER = {"role": "user", "content": "the"}
TOOL = {"type": "function", "function": {"name": "cross", "parameters": SCHEMA}}
SAMPLED = {"seed": 5, "temperature": 1.5, "top_k": 20, "top_p": 0.95, "repeat_penalty": 1.3}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("ollama"), max_position_embeddings=2048)
    settings = {"chat_template": TEMPLATES["Hermes"], "served_model_names": ["herd:1b"]}
    with client_of(folder, controls=FREE_ROWS, threads=1, **settings) as client:
        yield client


@pytest.fixture
def client(http):
    return ollama.Client(str(http.base_url))


@pytest.fixture
def say(http, monkeypatch):
    """Script the reply, and return a list that gains each prompt."""

    def say(text):
        prompts, pieces = [], http.service.model.tokenizer.pieces
        make_say(monkeypatch, pieces, lambda prompt: prompts.append(prompt) or text)
        return prompts

    return say


def test_options_give_the_text_of_the_other_apis(http, client):
    fields = SAMPLED | {"repeat_last_n": 64, "max_tokens": 30, "messages": [USER]}
    [expected] = http.post("/v1/chat/completions", json=fields).json()["choices"]
    options = SAMPLED | {"num_predict": 30, "num_ctx": 4096, "num_gpu": 0, "tfs_z": 1}
    whole = client.chat("herd:1b", [USER], options=options, logprobs=True, top_logprobs=2)
    parts = list(client.chat("herd:1b", [USER], options=options, stream=True))
    text = client.generate("herd:1b", "the", options=options).response
    assert whole.message.content == expected["message"]["content"] == text
    assert "".join(part.message.content for part in parts) == text
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert whole.done_reason == parts[-1].done_reason == expected["finish_reason"]
    assert whole.eval_count == parts[-1].eval_count == len(whole.logprobs)
    assert len(whole.logprobs[0].top_logprobs) == 2
    assert whole.total_duration > whole.prompt_eval_duration > 0


def test_a_reply_streams_unless_it_is_told_not_to(http):
    body = {"model": "herd:1b", "prompt": "the", "options": {"num_predict": 3}}
    response = http.post("/api/generate", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in response.text.splitlines()][-2:] == [False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_wait_is_filled_with_what_clients_can_read(http, monkeypatch, stream):
    for name in ("KEEP_ALIVE_SECONDS", "SILENT_SECONDS"):
        monkeypatch.setattr(responder, name, 0.0005)
    body = {"messages": [USER], "ignore_eos": True, "max_tokens": 200, "stream": stream}
    lines = http.post("/api/chat", json=body).text.splitlines()
    assert [json.loads(line) for line in lines][-1]["eval_count"] == 200
    assert stream or lines[0].startswith(" ")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_tool_calls(client, say, stream):
    say(f"<think>Hm.</think>{CALL['Hermes']}\n{CALL['Hermes']}")
    reply = client.chat("herd:1b", [USER], tools=[TOOL], think=True, stream=stream)
    messages = [part.message for part in reply] if stream else [reply.message]
    assert "".join(each.thinking or "" for each in messages) == "Hm."
    calls = [call for each in messages for call in each.tool_calls or ()]
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("cross", json.loads(ARGUMENTS))
    ] * 2

    prompts = say("Done.")
    turn = ollama.Message(role="assistant", thinking="Hm.", tool_calls=calls[:1])
    result = {"role": "tool", "tool_name": "cross", "content": "dry"}
    reply = client.chat("herd:1b", [USER, turn, result], tools=[TOOL], think=False)
    assert (reply.message.content, reply.done_reason) == ("Done.", "stop")
    assert '<think>Hm.</think><tool_call>\n{"name": "cross"' in prompts[0]
    assert prompts[0].endswith("dry<|im_end|>\n<|im_start|>assistant\n<think></think>")


def test_a_call_that_is_cut_off_is_not_sent(client, say):
    say(CALL["Hermes"])
    whole = client.chat("herd:1b", [USER], tools=[TOOL]).eval_count
    reply = client.chat("herd:1b", [USER], tools=[TOOL], options={"num_predict": whole - 25})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_format(client, say):
    reply = client.generate("herd:1b", "the", format=SCHEMA, think=False, options={"seed": 1})
    jsonschema.validate(json.loads(reply.response), SCHEMA)
    say("no JSON")
    reply = client.chat("herd:1b", [USER], format="json", think=False, options={"num_predict": 5})
    assert reply.message.content.lstrip().startswith("{")


def test_the_prompt_of_generate(client, say):
    prompts = say("Yes.")
    first = client.generate("herd:1b", "one", system="Be.")
    client.generate("herd:1b", "two", context=first.context)
    assert client.generate("herd:1b", "three", raw=True).context is None
    turn = "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n"
    assert prompts[0] == "<|im_start|>system\nBe.<|im_end|>\n" + turn % "one"
    assert prompts[1] == f"{prompts[0]}Yes.<|im_end|>{turn % 'two'}"
    assert prompts[2] == "three"


def test_a_last_message_of_the_assistant_is_continued(client, say):
    prompts = say("!")
    client.chat("herd:1b", [USER, {"role": "assistant", "content": "Well"}])
    assert prompts[0].endswith("assistant\nWell")


def test_the_model_is_described(http, client):
    [listed], [running] = client.list().models, client.ps().models
    assert listed.model == running.model == "herd:1b"
    assert (listed.details.family, listed.details.format) == ("llama", "safetensors")
    assert (listed.size > 0, running.context_length) == (True, 2048)
    shown = client.show("herd:1b")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 2048
    assert client.pull("herd:1b").status == "success"
    assert http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda c: c.chat("qwen3:8b", [USER]), 404, "this server has herd:1b"),
        (lambda c: c.show("qwen3:8b"), 404, "not served here"),
        (lambda c: c.pull("qwen3:8b"), 404, "cannot download"),
        (lambda c: c.copy("herd:1b", "other"), 404, "cannot change this server's models"),
        (lambda c: c.embed("herd:1b", "the"), 400, "does not embed"),
        (lambda c: c.generate("herd:1b", "a", template="{{ .Prompt }}"), 400, "template is not"),
        (lambda c: c.generate("herd:1b", "a", images=[b"x"]), 400, "no images"),
        (lambda c: c.chat("herd:1b", [USER | {"images": [b"x"]}]), 400, "no images"),
        (lambda c: c.generate("herd:1b", "a", keep_alive="soon"), 400, "keep_alive must be"),
        (lambda c: c.generate("herd:1b", "a", options={"temprature": 0}), 400, "use temperature"),
        (lambda c: c.generate("herd:1b", "a", options={"top_p": 7}), 400, "top_p"),
        (lambda c: list(c.generate("herd:1b", "7 " * 3000, stream=True)), 400, "too long"),
    ],
)
def test_errors_reach_the_client(client, call, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        call(client)
    assert caught.value.status_code == status
