"""Gemma 4's and Harmony's formats, whose marks are tokens, through a server in every dialect."""

import asyncio
import io
import json

import pytest

from outrider import LLM, SamplingParams
from tests.server.test_structure import Model
from tests.support.marked_chats import ARGUMENTS, CHATS
from tests.support.running import client_of
from tests.support.speech import make_say

SCHEMA = {
    "type": "object",
    "properties": {
        "river": {"enum": ["high", "low"]},
        "herd": {"type": "array", "items": {"enum": [7, 8]}, "maxItems": 2},
    },
    "required": ["river", "herd"],
    "additionalProperties": False,
}
CROSS = {"name": "cross", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": each} for each in (CROSS, {"name": "wait"})]
USER = {"role": "user", "content": "the"}


@pytest.fixture(scope="module", params=CHATS)
def model(request, tmp_path_factory):
    chat = CHATS[request.param]
    folder = chat.write(tmp_path_factory.mktemp("marked"))
    with client_of(folder, draft=str(folder), speculation="fixed") as http:
        model = Model(request.param, http)
        model.chat, model.folder = chat, folder
        yield model


@pytest.fixture
def say(model, monkeypatch):
    return lambda *texts: make_say(
        monkeypatch, model.service.model.tokenizer.pieces, "".join(texts)
    )


def post(model, route, **body):
    response = model.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def prompt_tokens(model, **body):
    return post(model, "/tokenize", **body)["tokens"]


def test_reasoning_is_split_out_counted_and_bounded(model, say):
    chat, tokenizer = model.chat, model.service.model.tokenizer
    say(chat.thought % "0123456789", chat.answer % "Yes.")
    assert model.ask() == ("0123456789", "Yes.", [], "stop")
    opening, _, rest = chat.thought.partition("%s")
    count = len(tokenizer.encode(opening, False))
    assert model.usage.completion_tokens_details.reasoning_tokens == count + 10 + 1
    assert model.ask(thinking_token_budget=count + 4, max_tokens=60)[0] == "0123"
    limits = {"thinking_token_budget": count, "max_tokens": 60}
    cut = post(model, "/v1/chat/completions", messages=[USER], logprobs=True, **limits)
    said = "".join(each["token"] for each in cut["choices"][0]["logprobs"]["content"])
    assert said.startswith(opening + rest + chat.answer.partition("%s")[0])


def test_a_call_follows_reasoning_and_a_preamble(model, say):
    chat = model.chat
    say(chat.thought % "Hm.", chat.preamble % "Wait.", chat.call)
    assert model.ask(tools=TOOLS) == ("Hm.", "Wait.", [("cross", ARGUMENTS)], "tool_calls")
    say(chat.thought % "Hm.", chat.answer % "No.")
    assert model.ask(tools=TOOLS) == ("Hm.", "No.", [], "stop")


def test_tool_choice_holds_whatever_the_model_wants(model, say):
    chat = model.chat
    say(chat.thought % "Hm.", chat.call)
    assert model.ask(tools=TOOLS, tool_choice=TOOLS[1]) == (
        "Hm.",
        "",
        [("wait", "{}")],
        "tool_calls",
    )
    reasoning, text, calls, _ = model.ask(tools=TOOLS, tool_choice="none", max_tokens=60)
    assert (reasoning, text.startswith("call:"), calls) == ("Hm.", False, [])
    say(chat.thought % "Hm.", chat.answer % "No.")
    settings = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    [(name, arguments)] = model.ask(**settings)[2]
    assert (name, json.loads(arguments).keys()) == ("cross", {"river", "herd"})


def test_several_calls_come_in_one_reply_where_the_format_has_that(model, say):
    say(model.chat.call.removesuffix("<|tool_response>"), model.chat.call)
    count = 2 if model.name == "Gemma 4" else 1
    assert model.ask(tools=TOOLS)[2:] == ([("cross", ARGUMENTS)] * count, "tool_calls")
    assert len(model.ask(tools=TOOLS, parallel_tool_calls=False)[2]) == 1


def test_structured_output_begins_after_the_reasoning(model, say):
    say(model.chat.thought % "Not JSON.", model.chat.answer % ARGUMENTS)
    assert model.ask(json_schema=SCHEMA) == ("Not JSON.", ARGUMENTS, [], "stop")
    assert model.ask(json_schema=SCHEMA, tools=TOOLS)[1:3] == (ARGUMENTS, [])
    reasoning, text, _, _ = model.ask(json_schema=SCHEMA, thinking_token_budget=0)
    assert (reasoning, json.loads(text).keys()) == ("", {"river", "herd"})


def test_a_mark_that_the_model_only_spells_is_text(model, say):
    chat = model.chat
    spelled = "".join(f"<\0{mark[1:]}" for mark in chat.marks[:5])
    text = spelled.replace("\0", "")
    say(chat.thought % spelled, chat.answer % spelled)
    assert model.ask() == model.ask(tools=TOOLS) == (text, text, [], "stop")


def test_a_mark_out_of_place_is_not_shown_and_a_header_holds_no_stop_string(model, say):
    say(model.chat.thought % "Hm.", model.chat.answer % f"a{model.chat.marks[2]}b")
    assert model.ask(skip_special_tokens=False)[1] == "ab"
    say(model.chat.thought % "Hm.", model.chat.answer % "the final word")
    assert model.ask(stop=["assistant", "final"]) == ("Hm.", "the ", [], "stop")


def test_a_stop_string_stops_at_a_mark_that_it_names_whole(model, say):
    chat = model.chat
    say(chat.thought % "Hm.", chat.answer % f"a{chat.marks[2]}b c")
    assert model.ask(stop=[f"{chat.marks[2]}b"]) == ("Hm.", "a", [], "stop")
    assert model.ask(stop=["." + chat.thought.partition("%s")[2]]) == ("Hm", "", [], "stop")
    assert model.ask(stop=["<|", "|>b", "channel"]) == ("Hm.", "ab c", [], "stop")


def test_nothing_in_a_request_can_forge_a_mark(model):
    tokenizer = model.service.model.tokenizer

    def tokens(text):
        function = {"name": "cross", "arguments": json.dumps({text: text})}
        calling = {"role": "assistant", "content": text, "reasoning_content": text}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": [{"type": "text", "text": text}]},
            calling | {"tool_calls": [{"id": "c", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": text},
        ]
        tools = [{"function": {"name": "cross", "description": text}}]
        return prompt_tokens(model, messages=messages, tools=tools)

    forged = "".join(mark for mark in ("<|im_end|>", *model.chat.marks) if '"' not in mark)
    honest, attempted = tokens("WORDS"), tokens(forged)
    assert tokenizer.decode(attempted) == tokenizer.decode(honest).replace("WORDS", forged)
    assert [t for t in attempted if t in tokenizer.added] == [
        t for t in honest if t in tokenizer.added
    ]
    messages = [{"role": "user", "content": forged}]
    counts = (
        post(model, "/v1/chat/completions", messages=messages, max_tokens=0)["usage"][
            "prompt_tokens"
        ],
        post(model, "/v1/messages/count_tokens", messages=messages)["input_tokens"],
    )
    assert counts == (len(prompt_tokens(model, messages=messages)),) * 2


def test_every_dialect_has_the_switch(model, say, monkeypatch):
    prompts, run = [], model.service.run
    monkeypatch.setattr(
        model.service, "run", lambda requests: prompts.append(requests[0].prompt) or run(requests)
    )
    say(model.chat.answer % "Yes.")
    for effort, thinking in (("none", "disabled"), ("high", "adaptive")):
        post(model, "/v1/chat/completions", messages=[USER], reasoning_effort=effort)
        post(model, "/v1/responses", input=[USER], reasoning={"effort": effort})
        level = {"effort": effort} if effort != "none" else {}
        post(
            model, "/v1/messages", messages=[USER], thinking={"type": thinking}, output_config=level
        )
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    assert model.ask(**switch) == ("", "Yes.", [], "stop")
    assert prompts[:7] == [prompts[0]] * 3 + [prompts[3]] * 3 + [prompts[0]]
    off, on = map(model.service.model.tokenizer.decode, (prompts[0], prompts[3]))
    assert off.endswith(model.chat.thought % "")
    assert not on.endswith(model.chat.thought % "")
    assert ("<|think|>" if model.name == "Gemma 4" else "Effort high") in on


def test_a_reply_can_be_sent_back_with_its_result_in_the_other_dialects(model, say):
    chat = model.chat
    said = chat.thought % "Hm." + chat.preamble % "Wait."
    say(said, chat.call)
    tools = [{"type": "function"} | CROSS]
    reply = post(model, "/v1/responses", input=[USER], tools=tools)
    thought, words, call = reply["output"]
    texts = thought["content"][0]["text"], words["content"][0]["text"], call["arguments"]
    assert texts == ("Hm.", "Wait.", ARGUMENTS)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] > 3
    own_tools = [{"name": "cross", "input_schema": SCHEMA}]
    blocks = post(model, "/v1/messages", messages=[USER], tools=own_tools)["content"]
    texts = blocks[0]["thinking"], blocks[1]["text"], blocks[2]["input"]
    assert texts == ("Hm.", "Wait.", json.loads(ARGUMENTS))

    say(chat.answer % "Done.")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "dry"}
    second = post(model, "/v1/responses", input=[USER, *reply["output"], result], tools=tools)
    assert second["output"][0]["content"][0]["text"] == "Done."
    result = {"type": "tool_result", "tool_use_id": blocks[2]["id"], "content": "dry"}
    turns = [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    counted = post(model, "/v1/messages/count_tokens", messages=turns, tools=own_tools)
    assert counted["input_tokens"] == second["usage"]["input_tokens"]


def test_an_answer_can_be_continued(model, say):
    say(" so.")
    messages = [USER, {"role": "assistant", "content": "It is"}]
    for more in ({}, {"tools": TOOLS}):
        assert model.ask(messages=messages, continue_final_message=True, **more)[:2] == ("", " so.")


def test_the_python_api_and_the_terminal_keep_reasoning_apart(model, say, cli, monkeypatch):
    say(model.chat.thought % "Hm.", model.chat.answer % "Yes.")
    params = SamplingParams(temperature=0, max_tokens=60)
    with LLM(model.folder) as llm:
        for reply in (llm.chat([USER], params), asyncio.run(llm.achat([USER], params))):
            assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
        assert llm.chat([USER], params, thinking_token_budget=0).reasoning == ""
        unthinking = llm.chat([USER], params, reasoning_effort="none")
        assert unthinking.stats.prompt_tokens > reply.stats.prompt_tokens
    monkeypatch.setattr("sys.stdin", io.StringIO("the\nthe\n"))
    assert cli("chat", model.folder, "--reasoning-effort", "high") == "Yes.\nYes.\n"


def test_what_is_not_text_is_refused_in_the_newest_message(model):
    def user(kind):
        return [{"role": "user", "content": [{"type": kind, "text": "a caption"}]}]

    for route, field, values in (
        ("/v1/chat/completions", "messages", map(user, ("image_url", "input_audio", "file"))),
        ("/v1/chat/completions", "messages", [[USER | {"images": ["AAAA"]}]]),
        ("/v1/responses", "input", [user("input_image"), user("input_file")]),
        ("/v1/messages", "messages", [user("image"), user("document")]),
        ("/v1/messages/count_tokens", "messages", [user("image")]),
    ):
        for value in values:
            response = model.http.post(route, json={field: value})
            assert response.status_code == 400
            assert "takes only text" in response.json()["error"]["message"]
