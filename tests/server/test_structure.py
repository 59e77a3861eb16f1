"""Structured output and tool calls. The model is random, so only the grammar keeps it in line."""

import json
import re

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, FakeDrafter, client_of, events_of
from tests.support.speech import TEMPLATES, make_say

SCHEMA = {
    "type": "object",
    "properties": {
        "river": {"type": "string", "enum": ["the high water", "the low water"]},
        "herd": {"type": "array", "items": {"$ref": "#/$defs/count"}, "maxItems": 4},
        "together": {"type": "boolean"},
    },
    "required": ["river", "herd", "together"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": 0, "maximum": 999}},
}
TOOLS = [
    {"type": "function", "function": {"name": "cross", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]
ARGUMENTS = '{"river": "the low water", "herd": [7], "together": true}'
CALL = {
    "Granite": f'<|tool_call|>[{{"name": "cross", "arguments": {ARGUMENTS}}}]',
    "Hermes": f'<tool_call>\n{{"name": "cross", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "Qwen XML": "<tool_call>\n<function=cross>\n<parameter=river>\nthe low water\n</parameter>\n"
    "<parameter=herd>\n[7]\n</parameter>\n<parameter=together>\ntrue\n</parameter>\n"
    "</function>\n</tool_call>",
    "Llama 3": f'{{"name": "cross", "parameters": {ARGUMENTS}}}',
}
CHAT = {"messages": [{"role": "user", "content": "the"}], "seed": 1, "max_tokens": 1000}


def complete(http, **fields):
    response = http.post("/v1/completions", json={"prompt": "the", "max_tokens": 200} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def is_instance(text):
    jsonschema.validate(json.loads(text), SCHEMA)
    return True


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            is_instance,
        ),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, is_instance),
        ({"json_schema": SCHEMA, "ignore_eos": True, "min_tokens": 200}, is_instance),
        ({"guided_json": json.dumps(SCHEMA), "top_k": 3, "frequency_penalty": 2}, is_instance),
        (
            {"structured_outputs": {"regex": "(é|🐎/)[0-9]{9}"}},
            re.compile(r"(é|🐎/)\d{9}").fullmatch,
        ),
        (
            {"guided_choice": ["<|im_end|>", "the", "the herd"]},
            {"<|im_end|>", "the", "the herd"}.__contains__,
        ),
        (
            {"grammar": 'root ::= item ("," item){3}\nitem ::= "(" item ")" | [a-c]'},
            re.compile(r"(\(*[a-c]\)*,?){4}").fullmatch,
        ),
    ],
)
def test_a_reply_keeps_to_its_grammar_and_equals_the_plain_one(http, fields, fits):
    fields |= {"n": 4, "seed": 3, "logprobs": 1}
    fast, plain = complete(http, **fields), complete(http, speculation="off", **fields)
    assert fast["choices"] == plain["choices"]
    assert all(fits(c["text"]) and c["finish_reason"] == "stop" for c in fast["choices"])
    assert fast["timings"]["draft_n_accepted"] > 0


def test_a_draft_that_exhausts_the_grammar_harms_no_reply(http):
    fields = {"guided_regex": "[xy](7a{100000}|c[0-9]{20})", "seed": 1, "n": 2}
    fields |= {"prediction": {"content": "x7"}, "logit_bias": [["7", -100], ["y", -100]]}
    assert (
        complete(http, **fields)["choices"]
        == complete(http, speculation="off", **fields)["choices"]
    )


def test_a_property_may_be_named_as_a_keyword_is(http):
    path = {"type": "string", "format": "path", "maxLength": 2}
    properties = {"enum": path, "propertyNames": {"type": "string"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    reply = complete(http, json_schema=schema | {"type": "object"}, logit_bias=[['"', 50]], seed=1)
    assert json.loads(reply["choices"][0]["text"]).keys() == properties.keys()


def test_an_empty_schema_beside_a_grammar_is_no_schema(http):
    free = complete(http, seed=1)["choices"]
    assert complete(http, seed=1, json_schema={}, grammar="")["choices"] == free
    assert complete(http, json_schema={}, grammar='root ::= "a"')["choices"][0]["text"] == "a"
    assert complete(http, seed=1, json_schema={})["choices"] != free


def test_json_mode_gives_an_object(http):
    closers = {"logit_bias": [['"', 6], ["}", 6]], "max_tokens": 2000, "n": 4, "seed": 1}
    reply = complete(http, response_format={"type": "json_object"}, **closers)
    assert all(isinstance(json.loads(choice["text"]), dict) for choice in reply["choices"])


def test_forced_tokens_are_drafts_that_are_always_kept(target):
    with client_of(target, lookup=False, controls=FREE_ROWS) as http:
        reply = complete(http, json_schema=SCHEMA, seed=1)
    [(name, count)] = reply["speculation"]["by_drafter"].items()
    assert name == "forced_by_grammar"
    assert count["accepted"] == count["drafted"] > reply["usage"]["completion_tokens"] / 2


def test_drafts_that_the_grammar_forbids_are_not_verified(target):
    letters = FakeDrafter(lambda query: [67] * query.limit)
    with client_of(target, [letters], speculation="fixed") as http:
        reply = complete(http, guided_regex="[0-9]{20}")
    assert (len(reply["choices"][0]["text"]), reply["timings"]["draft_n"]) == (20, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, "no text matches it"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "https://schemas.invalid/a.json"}}, "json_schema cannot be"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"response_format": {"type": "json_schema"}}, "has no schema"),
        ({"grammar": 'root ::= "a"', "guided_regex": "a"}, "give one"),
        ({"allowed_token_ids": [5], "logit_bias": [[5, False]]}, "no token to choose"),
    ],
)
def test_what_cannot_be_enforced_gets_a_400(http, fields, message):
    response = http.post("/v1/completions", json={"prompt": "the"} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


class Model:
    """A server with one of the templates. Each question is asked in three ways that must agree."""

    def __init__(self, name, http):
        self.name, self.service, self.http = name, http.service, http
        # Once off its script, a random model would as soon go on with a list as close it.
        self.one_call = {"parallel_tool_calls": False} if name == "Granite" else {}

    def wants_to_say(self, monkeypatch, text, thought=""):
        opening = "<think>" if self.name == "Hermes" and thought else ""
        closing = "</think>\n\n" if self.name == "Qwen XML" or thought else ""
        script = opening + thought + closing + text
        make_say(monkeypatch, self.service.model.tokenizer.pieces, script)

    def ask(self, **fields):
        def post(**more):
            response = self.http.post("/v1/chat/completions", json=CHAT | fields | more)
            assert response.status_code == 200, response.text
            return response

        whole, plain = (
            ChatCompletion.model_validate(post(speculation=s).json()) for s in ("auto", "off")
        )
        state = ChatCompletionStreamState()
        for event in events_of(post(stream=True)):
            state.handle_chunk(ChatCompletionChunk.model_validate(event))
        said = list(map(self._gist, (whole, plain, state.current_completion_snapshot)))
        assert said[0] == said[1] == said[2]
        self.usage = whole.usage
        return said[0]

    @staticmethod
    def _gist(completion):
        [choice] = completion.choices
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        assert len({call.id for call in message.tool_calls or ()}) == len(calls)
        reasoning = getattr(message, "reasoning_content", "")
        return reasoning, message.content or "", calls, choice.finish_reason


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, draft, tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("tools"), max_position_embeddings=2048)
    settings = {
        "chat_template": TEMPLATES[request.param],
        "draft": str(draft),
        "speculation": "fixed",
        "max_draft_tokens": 2,
        "threads": 1,
    }
    with client_of(folder, **settings) as http:
        yield Model(request.param, http)


def test_the_model_may_call_several_tools_or_just_answer(model, monkeypatch):
    separator = "; " if model.name == "Llama 3" else "\n"
    twice = separator.join([CALL[model.name]] * 2).replace("]\n<|tool_call|>[", ", ")
    model.wants_to_say(monkeypatch, twice)
    assert model.ask(tools=TOOLS) == ("", "", [("cross", ARGUMENTS)] * 2, "tool_calls")
    assert model.ask(tools=TOOLS, parallel_tool_calls=False)[2] == [("cross", ARGUMENTS)]
    assert model.ask(tools=TOOLS, tool_choice="none")[1] == twice
    model.wants_to_say(monkeypatch, '{"name": "the rider"} waits.')
    assert model.ask(tools=TOOLS) == ("", '{"name": "the rider"} waits.', [], "stop")


def test_a_call_can_be_required_named_or_restricted(model, monkeypatch):
    model.wants_to_say(monkeypatch, "No.")
    [(name, arguments)] = model.ask(tools=TOOLS[:1], tool_choice="required", **model.one_call)[2]
    assert (name, is_instance(arguments)) == ("cross", True)
    model.wants_to_say(monkeypatch, CALL[model.name])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    for choice in (TOOLS[1], allowed):
        reply = model.ask(tools=TOOLS, tool_choice=choice, **model.one_call)
        assert reply[2:] == ([("wait", "{}")], "tool_calls")


def spoken(model, pairs):
    if model.name != "Qwen XML":
        return CALL[model.name].replace(ARGUMENTS, json.dumps(dict(pairs)))
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=cross>\n{values}</function>\n</tool_call>"


def call_with(model, monkeypatch, schema, pairs, ending=""):
    model.wants_to_say(monkeypatch, spoken(model, pairs) + ending)
    tool = {"type": "function", "function": {"name": "cross", "parameters": schema}}
    *_, [(_, arguments)], reason = model.ask(tools=[tool], **model.one_call)
    assert reason == "tool_calls"
    return json.loads(arguments)


def test_arguments_come_in_any_order_and_keep_their_types(model, monkeypatch):
    text_or_null = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {
        "yes": ({"type": "boolean"}, True),
        "nothing": (text_or_null, None),
        "text": (text_or_null, "None at all\n"),
        "empty": ({"type": "string"}, ""),
        "number": ({"type": ["integer", "string"]}, 3),
        "digits": ({"$ref": "#/properties/empty"}, "12"),
        "colour": ({"$ref": "#/$defs/colour"}, "red"),
        "list": ({"anyOf": [{"type": "array"}, {"type": "string"}]}, [1, 2]),
        "mail": ({"type": "string", "pattern": "(?!a).*", "format": "path"}, "b"),
        "untyped": ({}, "free"),
    }
    schema = {
        "properties": {name: own for name, (own, _) in properties.items()},
        "required": ["yes", "mail"],
        "$defs": {"colour": {"enum": ["red", "green"]}},
    }
    pairs = [(name, value) for name, (_, value) in reversed(properties.items())]
    ending = "" if model.name in ("Llama 3", "Granite") else "\n"
    assert call_with(model, monkeypatch, schema, pairs, ending) == dict(pairs)


def test_a_required_argument_cannot_be_left_out_nor_any_repeated(model, monkeypatch):
    schema = {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "required": ["b"]}
    assert call_with(model, monkeypatch, schema, [("a", 1)]) == {"a": 1, "b": 2}


def test_a_tool_may_take_any_arguments(model, monkeypatch):
    assert call_with(model, monkeypatch, {"type": "object"}, [("a", "b")]) == {"a": "b"}


def test_a_grammar_with_tags_of_its_own_is_not_taken_for_reasoning(model, monkeypatch):
    model.wants_to_say(monkeypatch, "<a><b>")
    assert model.ask(grammar='root ::= "<" [a-z] ">" root?')[1] == "<a><b>"


def test_a_grammar_that_begins_with_spaces_is_not_taken_for_reasoning(model, monkeypatch):
    model.wants_to_say(monkeypatch, "   a...")
    assert model.ask(grammar='root ::= " " root "." | "a"')[1].strip() == "a..."


def test_spaces_can_be_freed(model, monkeypatch):
    model.wants_to_say(monkeypatch, text := '{"a":1,\n  "b": 2}')
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    assert model.ask(json_schema=schema)[1] == text


def test_a_call_that_is_cut_off_ends_with_length(model, monkeypatch):
    model.wants_to_say(monkeypatch, CALL[model.name])
    model.ask(tools=TOOLS)
    limit = model.usage.completion_tokens - 35
    *_, [(name, arguments)], reason = model.ask(tools=TOOLS, max_tokens=limit)
    assert (name, reason) == ("cross", "length")
    assert ARGUMENTS.startswith(arguments)
    assert arguments != ARGUMENTS
    call = {"id": "c", "function": {"name": name, "arguments": arguments}}
    history = [*CHAT["messages"], {"role": "assistant", "tool_calls": [call]}, *CHAT["messages"]]
    assert model.ask(tools=TOOLS, messages=history)[3] == "tool_calls"


def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(model, monkeypatch):
    for text, expected in (
        (CALL[model.name], ("", [("cross", ARGUMENTS)])),
        (ARGUMENTS, (ARGUMENTS, [])),
    ):
        model.wants_to_say(monkeypatch, text)
        assert model.ask(tools=TOOLS, json_schema=SCHEMA)[1:3] == expected


def test_an_answer_in_json_is_never_taken_for_a_call(model, monkeypatch):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}} | model.one_call
    model.wants_to_say(monkeypatch, '{"name": "wait", "parameters": {"for": 1}}')
    assert model.ask(**fields)[2] == [("wait", "{}")] * (model.name == "Llama 3")
    for text in ('{"name": "wait", "arguments": {"for": 1}}', '{"name": "wait", "parameter": 1}'):
        model.wants_to_say(monkeypatch, text)
        assert model.ask(**fields)[1:3] == (text, [])


def test_an_answer_to_a_regex_is_never_taken_for_a_call(model, monkeypatch):
    fields = {"tools": TOOLS[1:], "guided_regex": "(?s).{1,200}", "parallel_tool_calls": False}
    model.wants_to_say(monkeypatch, CALL[model.name].replace("cross", "wait"))
    assert model.ask(**fields)[2] == [("wait", "{}")]
    model.wants_to_say(monkeypatch, text := "." + CALL[model.name][:100])
    assert model.ask(**fields)[1:3] == (text, [])


def test_reasoning_is_free_of_the_grammar_split_out_counted_and_bounded(model, monkeypatch):
    if model.name in ("Llama 3", "Granite"):
        pytest.skip("its template has no reasoning")
    model.wants_to_say(monkeypatch, ARGUMENTS, thought="0123456789" * 3)
    assert model.ask(json_schema=SCHEMA) == ("0123456789" * 3, ARGUMENTS, [], "stop")
    assert 30 < model.usage.completion_tokens_details.reasoning_tokens < 46
    reasoning, content, _, _ = model.ask(json_schema=SCHEMA, thinking_token_budget=15)
    assert 5 < len(reasoning) <= 15
    assert is_instance(content)


def test_a_tool_that_cannot_be_enforced_is_let_go_unless_it_is_strict(http):
    odd = {"name": "odd", "parameters": {"properties": {"a": {"$ref": "#/nowhere"}}}}
    for strict, status in ((False, 200), (True, 400)):
        tools = [{"type": "function", "function": odd | {"strict": strict}}]
        body = CHAT | {"tools": tools, "tool_choice": "required", "max_tokens": 5}
        assert http.post("/v1/chat/completions", json=body).status_code == status


def test_the_older_functions_field(http):
    body = CHAT | {"functions": [{"name": "wait"}], "function_call": {"name": "wait"}}
    [choice] = ChatCompletion.model_validate(
        http.post("/v1/chat/completions", json=body).json()
    ).choices
    assert choice.message.function_call.to_dict() == {"name": "wait", "arguments": "{}"}
    assert choice.finish_reason == "function_call"


def test_a_choice_that_holds_a_bad_word_is_never_begun(http):
    def reply(*choices):
        fields = {"guided_choice": choices, "bad_words": ["cat"], "n": 16, "seed": 1}
        return http.post("/v1/completions", json={"prompt": "the"} | fields)

    assert {each["text"] for each in reply("cat", "a cat.", "dog").json()["choices"]} == {"dog"}
    assert "bans every choice" in reply("cat").json()["error"]["message"]
