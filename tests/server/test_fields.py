"""A field that was meant to change the reply is never dropped, and harmless extras pass."""

import json
import random
import string

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from outrider import RequestError
from outrider.server.dialects.body import MAX_UNKNOWN_NAMES, check_fields, parse_body
from outrider.server.http.app import POST_ROUTES

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
QUESTION = {"role": "user", "content": "Hi"}
LEAST = {
    **{route: {"messages": [QUESTION]} for route in (CHAT, MESSAGES, COUNT)},
    **{route: {"prompt": "Hi"} for route in (TEXT, "/completion", "/tokenize")},
    RESPONSES: {"input": "Hi"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
}
SCHEMA = {"type": "object", "properties": {"max_token": {"type": "integer"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def parsed(route, fields):
    body = parse_body(json.dumps(LEAST[route] | fields).encode(), POST_ROUTES[route])
    check_fields(body)
    return body


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def turn(**fields):
    return {"messages": [QUESTION, {"role": "assistant"} | fields]}


@pytest.mark.parametrize(
    ("route", "fields", "param", "advice"),
    [
        (CHAT, {"max_token": 5}, "max_token", "use max_tokens"),
        (CHAT, {"stop_sequences": ["a"]}, "stop_sequences", "use stop"),
        (CHAT, {"system": "Be."}, "system", 'use messages, as a first message with the role "sy'),
        (CHAT, {"respose_format": {"type": "json_object"}}, "respose_format", "use response_form"),
        (CHAT, {"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices", "choice"),
        (CHAT, {"lora_path": "/a/folder"}, "lora_path", "name of an adapter"),
        (CHAT, {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size", "not supported"),
        (CHAT, {"maxTokens": 5}, "maxTokens", "use max_tokens"),
        (CHAT, {"tempreture": 0}, "tempreture", "use temperature"),
        (CHAT, {"max_new_tokens": 5, "max_tokens": 6}, "max_new_tokens", "use max_tokens"),
        (CHAT, {"options": {"num_predict": 5}}, "options.num_predict", "max_tokens, at the top"),
        (CHAT, {"extra_body": {"top_k": 5}}, "extra_body.top_k", "use top_k, at the top level"),
        (CHAT, {"format": "json"}, "format", "use response_format"),
        (CHAT, {"enable_thinking": False}, "enable_thinking", "use chat_template_kwargs.enable_"),
        (CHAT, {"reasoning": {"effort": "low"}}, "reasoning", "use reasoning_effort"),
        (CHAT, {"stream_options": {"includeUsage": True}}, "stream_options.includeUsage", "_usage"),
        (CHAT, tool(paramters=SCHEMA), "tools[0].function.paramters", "use parameters"),
        (CHAT, tool(input_schema=SCHEMA), "tools[0].function.input_schema", "use parameters"),
        (CHAT, turn(tool_call=[CALL]), "messages[1].tool_call", "use tool_calls"),
        (CHAT, turn(content="a", prefix=True), "messages[1].prefix", "continue_final_message"),
        (
            CHAT,
            turn(tool_calls=[{"function": {"name": "f", "args": {"a": 1}}}]),
            "messages[1].tool_calls[0].function.args",
            "use arguments",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_object", "json_schema": SCHEMA}},
            "response_format.json_schema.properties",
            "use schema",
        ),
        (CHAT, {"raw": True}, "raw", "use /v1/completions"),
        (CHAT, {"prefill": "{"}, "prefill", "use continue_final_message"),
        (CHAT, {"truncate": 5}, "truncate", "use truncate_prompt_tokens"),
        (CHAT, {"force_words_ids": [[2]]}, "force_words_ids", "not supported"),
        (TEXT, {"history": [QUESTION]}, "history", "use prompt"),
        (TEXT, {"top_logprobs": 3}, "top_logprobs", "use logprobs"),
        (TEXT, {"do_sample": False}, "do_sample", "use temperature"),
        (TEXT, {"sed": 1}, "sed", "use seed"),
        (RESPONSES, {"system": "Be."}, "system", "use instructions"),
        (RESPONSES, {"reasoning_effort": "low"}, "reasoning_effort", "use reasoning.effort"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "reasoning.efort", "use effort"),
        (RESPONSES, {"text": {"type": "json_object"}}, "text.type", "use format"),
        (MESSAGES, {"stop_sequence": "a"}, "stop_sequence", "use stop_sequences"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget": 9}}, "thinking.budget", "_tokens"),
        (MESSAGES, turn(content="", tool_calls=[CALL]), "messages[1].tool_calls", "use content"),
        (COUNT, {"sytem": "Be."}, "sytem", "use system"),
        ("/completion", {"n_predicts": 5}, "n_predicts", "use n_predict"),
        ("/completion", {"n_indent": 4}, "n_indent", "not supported"),
        ("/infill", {"suffix": "c"}, "suffix", "use input_suffix"),
        ("/tokenize", {"text": "Hi"}, "text", "use content"),
    ],
)
def test_a_lost_field_is_refused_with_the_right_one(route, fields, param, advice):
    with pytest.raises(RequestError) as failure:
        parsed(route, fields)
    assert failure.value.param == param
    assert advice in str(failure.value).removeprefix(param)


@pytest.mark.parametrize("route", LEAST)
def test_any_one_slip_in_any_field_is_caught(route):
    rng, own = random.Random(0), POST_ROUTES[route].model_fields
    for name in (name for name in own if len(name.replace("_", "")) > 4):
        for _ in range(8):
            at, letter = rng.randrange(len(name) - 1), rng.choice(string.ascii_lowercase)
            middle = rng.choice(
                [
                    name[at + 1],
                    letter + name[at + 1],
                    letter + name[at : at + 2],
                    name[at : at + 2][::-1],
                ]
            )
            if (slip := name[:at] + middle + name[at + 2 :]) not in (*own, "mode"):
                with pytest.raises(RequestError, match=f"^{slip} is not"):
                    parsed(route, {slip: 7})


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"max_token": None, "lora": [], "no_repeat_ngram_size": 0, "do_sample": True}),
        (CHAT, {"max_new_tokens": 5, "max_tokens": 5, "do_sample": False, "temperature": 0}),
        (
            CHAT,
            {"chat_id": "1", "session_id": "2", "id": "3", "tool_ids": ["a"], "features": {"a": 1}},
        ),
        (CHAT, {"options": {"num_ctx": 8}, "extra_body": {}, "keep_alive": "5m", "provider": "a"}),
        (CHAT, {"reasoning_format": "auto", "timings_per_token": True, "return_progress": True}),
        (CHAT, {"priority": 1, "request_id": "a", "length_penalty": 1.2, "step": 1, "feed": 1}),
        (CHAT, tool(parameters=SCHEMA, title="F") | {"metadata": {"max_token": "5"}}),
        (CHAT, turn(tool_calls=[CALL | {"index": 0}], refusal="", annotations=[1], context="a")),
        (CHAT, {"chat_template_kwargs": {"thinking": True, "type": "a", "max_tokens": 1}}),
        (
            CHAT,
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {
                        "name": "a",
                        "strict": True,
                        "description": "b",
                        "schema": SCHEMA,
                    },
                }
            },
        ),
        (
            RESPONSES,
            {
                "reasoning": {"summary": "auto"},
                "text": {"verbosity": "low"},
                "client_metadata": {"a": "b"},
            },
        ),
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "omitted"}}),
        (
            MESSAGES,
            {"system": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]},
        ),
        (CHAT, {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": False}}),
        (CHAT, {"reasoning": {"effort": "low"}, "reasoning_effort": "low"}),
        (TEXT, {"raw": True, "truncate": False}),
        (COUNT, {"max_tokens": 5, "temperature": 1, "stream": True}),
        (
            "/completion",
            {
                "id_slot": 1,
                "n_keep": 4,
                "mirostat_tau": 5,
                "dry_base": 1.75,
                "speculative.n_max": 4,
            },
        ),
        ("/infill", {"n_indent": 4, "t_max_prompt_ms": 500, "t_max_predict_ms": 1000}),
    ],
)
def test_harmless_extras_pass(route, fields):
    assert (
        parsed(route, fields).model_fields_set
        >= fields.keys() & POST_ROUTES[route].model_fields.keys()
    )


@pytest.mark.parametrize(
    ("route", "params", "refused"),
    [
        (
            CHAT,
            chat_create_params.CompletionCreateParamsBase,
            {"audio", "modalities", "web_search_options"},
        ),
        (TEXT, completion_create_params.CompletionCreateParamsBase, set()),
        (RESPONSES, response_create_params.ResponseCreateParamsBase, {"image"}),
        (MESSAGES, message_create_params.MessageCreateParamsBase, {"mcp_servers"}),
    ],
)
def test_the_sdks_other_fields_pass_unless_they_ask_for_what_we_lack(route, params, refused):
    others = params.__annotations__.keys() - POST_ROUTES[route].model_fields.keys() - refused
    assert parsed(route, dict.fromkeys(others, "x")).model_extra.keys() == others


def test_unknown_names_are_counted_once_each_up_to_a_limit():
    messages = [QUESTION | {"id": "a"}] * (MAX_UNKNOWN_NAMES + 1)
    assert len(parsed(CHAT, {"messages": messages}).messages) == len(messages)
    messages = [QUESTION | {f"key{index}": 1} for index in range(MAX_UNKNOWN_NAMES + 1)]
    with pytest.raises(RequestError, match="limit of 10,000 unknown fields"):
        parsed(CHAT, {"messages": messages})


def test_over_http_it_is_a_400(http):
    response = http.post(CHAT, json=LEAST[CHAT] | {"max_token": 1, "stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "max_token")


@pytest.mark.parametrize(
    "fields",
    [{"enable_thinking": False}, {"think": False}, {"reasoning": {"effort": "low"}}],
    ids=str,
)
def test_another_servers_switch_for_reasoning_passes_if_the_model_has_none(http, fields):
    assert http.post(CHAT, json=LEAST[CHAT] | fields | {"max_tokens": 1}).status_code == 200
    with pytest.raises(RequestError, match="is not a field here"):
        parsed(CHAT, fields)
