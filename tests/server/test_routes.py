import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import ValidationError

from outrider.server.dialects.chat import ChatBody
from outrider.server.dialects.completions import CompletionBody
from tests.support.running import events_of

MESSAGES = [{"role": "user", "content": "the river"}]
COMMON = {"max_tokens": 20, "cache_prompt": False, "seed": 1, "ignore_eos": True}
BODIES = {
    "/v1/completions": COMMON | {"prompt": "the river", "logprobs": 2},
    "/v1/chat/completions": COMMON | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2},
}


def test_a_llama_cpp_request_without_a_model(http):
    reply = http.post(
        "/v1/completions", json={"prompt": "the", "n_predict": 30, "seed": 2, "ignore_eos": True}
    ).json()
    assert Completion.model_validate(reply).usage.completion_tokens == 30
    assert reply["timings"]["predicted_n"] == 30
    assert 0 < reply["timings"]["draft_n_accepted"] <= reply["timings"]["draft_n"]


@pytest.mark.parametrize("route", BODIES)
def test_one_request_can_opt_out_and_gets_the_same_reply(http, route):
    fast = http.post(route, json=BODIES[route]).json()
    plain = http.post(route, json=BODIES[route] | {"speculation": "off"}).json()
    assert (plain["choices"], plain["usage"]) == (fast["choices"], fast["usage"])
    assert fast["timings"]["draft_n"] > plain["timings"]["draft_n"] == 0


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_stream_adds_up_to_the_whole_reply(http, route, include_usage):
    whole = http.post(route, json=BODIES[route]).json()
    streaming = {"stream": True, "stream_options": {"include_usage": include_usage}}
    events = events_of(http.post(route, json=BODIES[route] | streaming))
    [expected], choices = whole["choices"], [c for event in events for c in event["choices"]]

    text = "".join(c["delta"]["content"] if "delta" in c else c["text"] for c in choices)
    assert text == expected.get("text", expected.get("message", {}).get("content"))
    for key in expected["logprobs"].keys() - {"refusal"}:
        joined = [entry for c in choices if c["logprobs"] for entry in c["logprobs"][key]]
        assert joined == expected["logprobs"][key]
        assert len(joined) == 20
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert ["timings" in event for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1].get("usage") == (whole["usage"] if include_usage else None)


def test_the_openai_package(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    [model] = client.models.list()
    assert client.models.retrieve(model.id) == model
    ask = {"model": model.id, "messages": MESSAGES, "max_completion_tokens": 12, "seed": 1}
    whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=1)
    chunks = list(client.chat.completions.create(**ask, stream=True))
    ChatCompletion.model_validate(whole.to_dict())
    deltas = [ChatCompletionChunk.model_validate(c.to_dict()).choices[0].delta for c in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content for delta in deltas) == whole.choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(**ask, temperature=-1)


def test_nulls_neutral_values_and_unknown_fields_change_nothing(http):
    body = BODIES["/v1/completions"]
    extras = {
        "prompt": [body["prompt"]],
        "n": 1,
        "tools": [],
        "stop": None,
        "novel": {},
        "model": "x",
    }
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    reply = http.post(
        "/v1/completions", content=json.dumps(body | extras), headers=as_curl_sends_it
    )
    assert reply.json()["choices"] == http.post("/v1/completions", json=body).json()["choices"]


def test_sampling_fields_reach_the_sampler(http):
    body = {"prompt": "the", "logit_bias": {"67": 100}, "max_tokens": 5}

    def choice(**changes):
        [only] = http.post("/v1/completions", json=body | changes).json()["choices"]
        return only["text"], only["finish_reason"]

    assert choice() == ("aaaaa", "length")
    assert choice(stop="aa") == choice(stop_token_ids=[67]) == ("", "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "param", "message"),
    [
        ({"prompt": None}, "prompt", "text or a list of token ids"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [5, 300]}, "prompt", "token id 300"),
        ({"prompt": [-1]}, "prompt", "token id -1"),
        ({"prompt": [2**70]}, "prompt", "token id"),
        ({"prompt": [5] * 100_000}, "prompt", "maximum context length is 100000 tokens"),
        ({"prompt": "x" * 5_000_000}, "prompt", "too long"),
        ({"prompt": ["a", ""]}, "prompt", "empty"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "token id -1"),
        ({"logit_bias": {"a": "b"}}, "logit_bias", "token ids or texts"),
        ({"stop_token_ids": [300]}, "stop_token_ids", "token id 300"),
        ({"temperature": float("nan")}, "temperature", "nan"),
        ({"max_tokens": -5}, "max_tokens", "at least 0"),
        ({"min_tokens": 20}, "min_tokens", "max_tokens (16)"),
        ({"stop": ["a", None]}, "stop", "a string or a list of strings"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n"),
        ({"mirostat": 3}, "mirostat", "from 0 to 2"),
        ({"samplers": ["min_p", "top_q"]}, "samplers", "unknown name"),
        ({"suffix": "end"}, "suffix", "fill in the middle"),
        ({"allowed_token_ids": [300]}, "allowed_token_ids", "token id 300"),
        ({"logit_bias": [[-1, False]]}, "logit_bias", "token id -1"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"num_beams": 4}, "num_beams", "not supported"),
        ({"speculation": "maybe"}, "speculation", "'off'"),
    ],
)
def test_a_bad_field_gets_a_400_that_names_it(http, changes, param, message, stream):
    body = json.dumps({"prompt": "the", "stream": stream} | changes)
    response = http.post("/v1/completions", content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert message in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"messages": []}',
        b'{"messages": ["hi"]}',
        b'{"messages": [{"role": "user", "contents": "hi"}]}',
        b'{"messages": [{"content": "hi"}]}',
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
    ],
    ids=lambda body: repr(body[:70]),
)
def test_a_bad_body_gets_a_400(http, body):
    response = http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


def test_other_refusals_have_the_same_shape(http):
    huge = http.post("/v1/completions", content=b" " * (17 << 20))
    responses = [huge, http.get("/v1/nothing"), http.get("/v1/completions")]
    assert [response.status_code for response in responses] == [413, 404, 405]
    assert all(response.json()["error"]["message"] for response in responses)


@pytest.mark.parametrize("field", ["prompt", "stop", "stop_token_ids", "logit_bias", "messages"])
def test_only_the_first_bad_item_of_a_field_is_examined(field):
    bad = dict.fromkeys(map(str, range(999))) if field == "logit_bias" else [None] * 999
    shape = ChatBody if field == "messages" else CompletionBody
    with pytest.raises(ValidationError) as refusal:
        shape.model_validate_json(json.dumps({"prompt": "the", field: bad}))
    assert refusal.value.error_count() <= 8
