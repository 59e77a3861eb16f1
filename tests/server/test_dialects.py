"""Responses, Anthropic's messages and llama.cpp's routes, checked against the SDKs' own types."""

import anthropic
import openai
import pytest
import tokenizers
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, events_of, serving
from tests.support.speech import TEMPLATES

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
CALL = '<tool_call>\n{"name": "ride", "arguments": {"to": "the river"}}\n</tool_call>'
EVERYTHING = f"<think>Far.</think>\n\nI go.\n{CALL}\n{CALL}"
USER = {"role": "user", "content": "the"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("coder"), max_position_embeddings=2048)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*FIM, "<think>", "</think>", "<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATES["Hermes"], "controls": FREE_ROWS}
    with serving(folder, draft=str(folder), **settings) as service:
        yield service


def test_every_dialect_gives_the_same_reply_and_speculates(http):
    common = {"seed": 4, "temperature": 0.9, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 30}

    def post(route, **fields):
        reply = http.post(route, json=common | {"ignore_eos": True} | fields).json()
        assert reply["timings"]["draft_n_accepted"] > 0
        return reply

    tokens = http.post("/tokenize", json={"messages": [USER]}).json()["tokens"]
    assert (
        post("/v1/chat/completions", messages=[USER])["choices"][0]["message"]["content"]
        == post("/v1/responses", input="the")["output"][0]["content"][0]["text"]
        == post("/v1/messages", messages=[USER])["content"][0]["text"]
        == post("/v1/completions", prompt=tokens)["choices"][0]["text"]
        == post("/completion", prompt=tokens)["content"]
    )


def test_responses_reason_speak_and_call_and_take_their_own_output_back(url, say, prompts):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    ask = {"model": "m", "tools": [{"type": "function", "name": "ride", "parameters": SCHEMA}]}
    say(EVERYTHING)
    whole = Response.model_validate(client.responses.create(input="the", **ask).to_dict())
    with client.responses.stream(input="the", **ask) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, message, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Far.", "I go.")
        assert [(c.name, c.arguments) for c in calls] == [("ride", '{"to": "the river"}')] * 2
        assert (response.status, message.status) == ("completed", "completed")
        assert response.usage.output_tokens_details.reasoning_tokens == 6

    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "WET"}
    client.responses.create(input=[USER, *whole.output, result], instructions="Be.", **ask)
    turn = f"assistant\n<think>Far.</think>I go.{CALL}{CALL}<|im_end|>\n<|im_start|>tool\nWET"
    assert turn in prompts[-1]
    assert "system\nBe." in prompts[-1]


def test_a_responses_stream_is_well_formed(http, say):
    say(EVERYTHING)
    body = {"input": "the", "tools": [{"type": "function", "name": "ride", "parameters": SCHEMA}]}
    response = http.post("/v1/responses", json=body | {"stream": True, "top_logprobs": 1})
    events = [*map(TypeAdapter(ResponseStreamEvent).validate_python, events_of(response, ""))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert response.text.startswith("event: response.created\n")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    cut = http.post("/v1/responses", json=body | {"max_output_tokens": 3}).json()
    assert Response.model_validate(cut).incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "fuction", "name": "a"}]}, "tools"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        ({"n": 2}, "n"),
    ],
)
def test_responses_that_need_what_we_lack_are_refused(http, fields, param):
    response = http.post("/v1/responses", json={"input": "the"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_messages_reason_speak_and_call_and_take_their_own_output_back(url, say, prompts):
    client = anthropic.Anthropic(base_url=url, api_key="none")
    ask = {"model": "m", "system": "Be.", "tools": [{"name": "ride", "input_schema": SCHEMA}]}
    say(EVERYTHING)
    whole = client.messages.create(messages=[USER], max_tokens=500, **ask)
    with client.messages.stream(messages=[USER], max_tokens=500, **ask) as stream:
        streamed = stream.get_final_message()
    counted = client.messages.count_tokens(messages=[USER], **ask).input_tokens
    for message in (Message.model_validate(whole.to_dict()), streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Far.", "I go.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("ride", {"to": "the river"})] * 2
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
    assert streamed.usage.input_tokens == 1

    result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "WET"}
    turns = [
        USER,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [result]},
    ]
    client.messages.create(messages=turns, max_tokens=1, **ask)
    turn = f"assistant\n<think>Far.</think>I go.{CALL}{CALL}<|im_end|>\n<|im_start|>tool\nWET"
    assert prompts[-1].endswith(f"{turn}<|im_end|>\n<|im_start|>assistant\n")


def test_messages_stop_continue_and_fail_in_anthropics_terms(url, http, say, prompts):
    client = anthropic.Anthropic(base_url=url, api_key="none")
    say("the herd waits")
    begun = [USER, {"role": "assistant", "content": "So"}]
    message = client.messages.create(
        model="m", messages=begun, max_tokens=50, stop_sequences=["wa"]
    )
    assert prompts[-1].endswith("assistant\nSo")
    assert (message.content[0].text, message.stop_sequence) == ("the herd ", "wa")
    assert message.stop_reason == "stop_sequence"

    response = http.post("/v1/messages", json={"messages": [USER], "max_tokens": 2, "stream": True})
    events = [*map(TypeAdapter(RawMessageStreamEvent).validate_python, events_of(response, ""))]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    assert events[-2].delta.stop_reason == "max_tokens"

    picture = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="'image'") as refusal:
        client.messages.create(model="m", messages=picture, max_tokens=1)
    assert (refusal.value.body["type"], bool(refusal.value.request_id)) == ("error", True)


def test_a_native_completion_whole_and_streamed(http, say):
    say("the herd\nwaits here")
    body = {
        "prompt": ["the", 5],
        "stop": ["here"],
        "n_probs": 2,
        "return_tokens": True,
        "mirostat": 0,
    }
    whole = http.post("/completion", json=body).json()
    *pieces, last = events_of(http.post("/completion", json=body | {"stream": True}), "")
    assert whole["content"] == "".join(p["content"] for p in pieces) == "the herd\nwaits "
    assert whole["tokens"] == [token for piece in pieces for token in piece["tokens"]]
    assert whole["tokens"] == [entry["id"] for entry in whole["completion_probabilities"]]
    assert not any(piece["stop"] for piece in pieces)
    for result in (whole, last):
        assert (result["stop_type"], result["stopping_word"]) == ("word", "here")
        assert (result["stop"], result["has_new_line"], result["prompt"]) == (True, True, "the#")
        assert (
            result["tokens_predicted"] == result["timings"]["predicted_n"] == len(whole["tokens"])
        )
    fields = ["stop_type", "generation_settings/top_k"]
    several = {"prompt": ["a", "b"], "n_cmpl": 2, "response_fields": fields}
    assert (
        http.post("/completion", json=several).json()
        == [dict(zip(fields, ("eos", 40), strict=True))] * 4
    )


def test_native_sampling_has_the_temperature_last_and_a_window_for_penalties(http):
    def tokens(**fields):
        body = {
            "prompt": "the",
            "n_predict": 60,
            "seed": 1,
            "ignore_eos": True,
            "return_tokens": True,
        }
        return http.post("/completion", json=body | fields).json()["tokens"]

    assert tokens(temperature=100, top_k=0, top_p=1, min_p=0.999) == tokens(temperature=0)
    for samplers in (["top_k", "top_p", "infill"], "kp", "top_k;top_p"):
        assert tokens(samplers=samplers, temperature=3) == tokens(min_p=0, temperature=1)
    uncut = tokens(top_k=0, top_p=1, min_p=0, temperature=1)
    assert tokens(samplers=["dry"], temperature=3) == uncut
    assert tokens(samplers="edkypmxt", temperature=3) == tokens(temperature=3)
    assert tokens(samplers="tkpm", temperature=3) != tokens(temperature=3)
    few = {"temperature": 0, "logit_bias": [[t, 100] for t in range(70, 74)], "repeat_penalty": 100}
    cycle = tokens(repeat_last_n=3, **few)
    assert cycle == cycle[:4] * 15
    assert sorted(cycle[:4]) == [70, 71, 72, 73]
    refusal = http.post("/completion", json={"prompt": "the", "dynatemp_range": 0.5}).json()
    assert (refusal["error"]["code"], refusal["error"]["param"]) == (400, "dynatemp_range")


def test_filling_in_the_middle(http, say, prompts):
    say("herd<|file_sep|>more")
    extra = [{"filename": "a.py", "text": "x"}]
    body = {"input_prefix": "the ", "input_suffix": " waits", "input_extra": extra}
    assert http.post("/infill", json=body).json()["content"] == "herd"
    reply = http.post("/v1/completions", json={"prompt": "the ", "suffix": " waits"}).json()
    assert reply["choices"][0]["text"] == "herd"
    middle = "<|fim_prefix|>the <|fim_suffix|> waits<|fim_middle|>"
    assert prompts == [f"<|file_sep|>a.py\nx\n<|file_sep|>\n{middle}", middle]


def test_tokens_there_and_back(http):
    def tokenize(**fields):
        return http.post("/tokenize", json={"content": "é the<|im_end|>"} | fields).json()["tokens"]

    assert tokenize()[-1] == 2
    assert 2 not in tokenize(parse_special=False)
    for tokens in (tokenize(), tokenize(parse_special=False)):
        assert (
            http.post("/detokenize", json={"tokens": tokens}).json()["content"] == "é the<|im_end|>"
        )
    assert [entry["piece"] for entry in tokenize(with_pieces=True)[:3]] == [[0xC3], [0xA9], " the"]
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_props_describe_the_model(http):
    props = http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert (props["chat_template"], props["eos_token"]) == (TEMPLATES["Hermes"], "<|im_end|>")
    assert props["total_slots"] == len(http.get("/slots").json()) == 64
