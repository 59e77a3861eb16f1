"""However the engine groups a reply's tokens into steps, its stream joins to the whole reply."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import Chunk, SamplingParams
from outrider.sequence.request import EngineOutput
from tests.support.running import client_of, events_of
from tests.support.speech import TEMPLATES

CALL = '<tool_call>\n{"name": "ride", "arguments": {"to": "é"}}\n</tool_call>'
TOOL = {"name": "ride", "parameters": {"type": "object"}}
MESSAGES = [{"role": "user", "content": "the"}]
WORDS = st.lists(st.sampled_from(["the", " ", "\n", "é", "<", "</th", "<tool"]), max_size=5).map(
    "".join
)


@st.composite
def steps(draw):
    """Draw a reply's text, cut into steps. A step may bring no text."""
    thought = draw(st.just("") | WORDS.map("<think>{}</think>\n\n".format))
    text = thought + draw(WORDS) + "\n".join([CALL] * draw(st.integers(0, 2)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def completion(whole, events):
    return whole["choices"][0]["text"], "".join(event["choices"][0]["text"] for event in events)


def llama_cpp(whole, events):
    return whole["content"], "".join(event["content"] for event in events)


def chat(whole, events):
    def joined(messages):
        calls = [call["function"] for each in messages for call in each.get("tool_calls", ())]
        return [
            *("".join(m.get(key) or "" for m in messages) for key in ("reasoning", "content")),
            "".join(call.get("name", "") + call["arguments"] for call in calls),
        ]

    choice, choices = whole["choices"][0], [event["choices"][0] for event in events]
    return (
        (joined([choice["message"]]), choice["finish_reason"]),
        (joined([each["delta"] for each in choices]), choices[-1]["finish_reason"]),
    )


def responses(whole, events):
    texts = [""] * sum(event["type"] == "response.output_item.added" for event in events)
    for event in filter(lambda event: "delta" in event, events):
        texts[event["output_index"]] += event["delta"]
    return [item.get("arguments") or item["content"][0]["text"] for item in whole["output"]], texts


def anthropic(whole, events):
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in filter(lambda event: event["type"] == "content_block_delta", events):
        [(key, text)] = [(key, text) for key, text in event["delta"].items() if key != "type"]
        blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + text
    for block in filter(lambda block: "partial_json" in block, blocks):
        block["input"] = json.loads(block.pop("partial_json"))
    return tuple([block | {"id": None} for block in each] for each in (whole["content"], blocks))


DIALECTS = {
    "/v1/completions": (completion, {"prompt": "the"}),
    "/completion": (llama_cpp, {"prompt": "the"}),
    "/v1/chat/completions": (chat, {"messages": MESSAGES, "tools": [{"function": TOOL}]}),
    "/v1/responses": (responses, {"input": "the", "tools": [TOOL | {"type": "function"}]}),
    "/v1/messages": (
        anthropic,
        {"messages": MESSAGES, "tools": [{"name": "ride", "input_schema": {"type": "object"}}]},
    ),
}


@pytest.fixture(scope="module")
def scripted(target):
    """A client of a server whose engine gives one output for each of the client's `texts`."""
    with client_of(target, chat_template=TEMPLATES["Hermes"], speculation="off") as http:
        service = http.service
        requests, _ = service.prepare(service.request(["the"], SamplingParams(max_tokens=1)))
        [[real]] = service.run(requests)

        async def run(_requests):
            *earlier, last = (Chunk(text=text, token_ids=(5,), logprobs=()) for text in http.texts)
            for chunk in earlier:
                yield [EngineOutput(0, chunk)]
            yield [replace(real, chunk=replace(last, finish_reason="stop"))]

        service.run = run
        yield http


@pytest.mark.parametrize("route", DIALECTS)
@settings(max_examples=settings().max_examples // 2 + 1)  # each makes two requests
@given(texts=steps())
def test_a_stream_joins_to_the_whole_reply(scripted, route, texts):
    read, body = DIALECTS[route]
    scripted.texts = ["".join(texts)]
    whole = scripted.post(route, json=body).raise_for_status().json()
    scripted.texts = texts
    stream = scripted.post(route, json=body | {"stream": True})
    expected, joined = read(whole, events_of(stream, "data: [DONE]\n\n" * ("completions" in route)))
    assert joined == expected
