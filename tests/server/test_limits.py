"""Each limit gives a 4xx that names it, and what users bring is well below."""

import httpx
import pytest

from benchmarks.limits import PAST_THE_LIMITS
from outrider.server.http import responder
from tests.support.running import listening, wait_until

USER = {"role": "user", "content": "the"}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_past_a_limit(http, name):
    route, make_body, named = PAST_THE_LIMITS[name]
    response = http.post(route, content=make_body())
    assert response.status_code in (400, 413)
    assert named in response.json()["error"]["message"]
    assert len(response.content) < 1000


def test_punctuation_inside_strings_counts_toward_no_limit(http):
    body = {"prompt": "the", "max_tokens": 1, "note": '[{,"\\' * 400_000}
    assert http.post("/v1/completions", json=body).status_code == 200


def test_an_agents_many_tools_are_taken(http):
    def tool(number):
        text = {"type": "string", "description": "the river", "maxLength": 1000}
        fields = {f"field{index}": text for index in range(8)}
        schema = {"type": "object", "properties": fields, "required": ["field0"]}
        return {"type": "function", "function": {"name": f"tool{number}", "parameters": schema}}

    request = {"messages": [USER], "tools": [*map(tool, range(128))], "tool_choice": "required"}
    cut = {"max_tokens": 60, "truncate_prompt_tokens": 10}
    [choice] = http.post("/v1/chat/completions", json=request | cut).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"].startswith("tool")


def test_json_inside_a_string_has_the_same_limits(http):
    deep = "[" * 980 + "]" * 980
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    request = {"messages": [USER, calling], "max_tokens": 1}
    assert http.post("/v1/chat/completions", json=request).status_code == 200
    assert "nesting" in http.post("/v1/chat/completions", json=request | {"guided_json": deep}).text


def test_a_client_that_stops_reading_gives_up_its_slot(service, monkeypatch):
    monkeypatch.setattr(responder, "STALLED_READER_SECONDS", 0.05)
    fields = {"max_tokens": -1, "ignore_eos": True, "logprobs": 20, "stream": True}
    fields |= {"prompt": [5] * 1000, "echo": True, "n": 12}  # more than the buffers hold
    with (
        listening(service) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=fields),
    ):
        assert server.state.admission.replies == 12
        wait_until(lambda: server.state.admission.replies == 0, seconds=100)
