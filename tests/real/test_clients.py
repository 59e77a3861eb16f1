"""The official SDKs and Schemathesis, against a server process with SmolLM2-135M-Instruct."""

import subprocess
import sys
from pathlib import Path
from typing import Literal

import anthropic
import httpx
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.running import server_process

pytestmark = pytest.mark.real_model

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "a key"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
GREEDY = {"model": MODEL, "temperature": 0}


class City(BaseModel):
    """Looks a city up."""

    name: str = Field(max_length=20)
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def url():
    """Unquantized, since each instruction set rounds in its own way, and so words replies anew."""
    with server_process(MODEL, "--api-key", KEY, "--quantization", "none") as server:
        yield server.url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def test_openai_chat_goes_on_from_its_cache(client):
    first = client.chat.completions.create(messages=[QUESTION], **GREEDY)
    assert first.choices[0].message.content == "The capital of France is Paris."
    turns = [QUESTION, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    ask = GREEDY | {"messages": turns, "max_completion_tokens": 30, "logprobs": True}
    warm = client.chat.completions.create(**ask)
    cold = client.chat.completions.create(**ask, extra_body={"cache_salt": "apart"})
    assert warm.choices[0].message.content == "The capital of Italy is Rome."
    assert warm.choices == cold.choices
    assert warm.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()


def test_openai_tools_there_and_back(client):
    tool = openai.pydantic_function_tool(City)
    ask = GREEDY | {"tools": [tool], "parallel_tool_calls": False, "max_tokens": 80}
    with client.chat.completions.stream(
        messages=[QUESTION], tool_choice="required", **ask
    ) as stream:
        *_, last = (event.chunk for event in stream if event.type == "chunk")
        completion = stream.get_final_completion()
    [call] = completion.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, City)
    assert last.timings["draft_n_accepted"] > 0
    result = {"role": "tool", "tool_call_id": call.id, "content": "The capital is Paris."}
    turns = [QUESTION, completion.choices[0].message, result]
    answer = client.chat.completions.create(messages=turns, tool_choice="none", **ask)
    assert "Paris" in answer.choices[0].message.content


def test_openai_parsed_output(client):
    completion = client.chat.completions.parse(messages=[QUESTION], response_format=City, **GREEDY)
    response = client.responses.parse(input=QUESTION["content"], text_format=City, **GREEDY)
    assert completion.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.name == "Paris"


def test_openai_responses_stream(client):
    with client.responses.stream(input=[QUESTION], **GREEDY) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text
    assert "Paris" in "".join(deltas)


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
    ask = {"model": MODEL, "messages": [QUESTION], "extra_body": {"temperature": 0}}
    with client.messages.stream(max_tokens=80, **ask) as stream:
        assert "Paris" in "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    counted = client.messages.count_tokens(**ask).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    tool = {"name": "city", "input_schema": City.model_json_schema()}
    forced = {"tools": [tool], "tool_choice": {"type": "tool", "name": "city"}}
    [call] = client.messages.create(max_tokens=80, **ask, **forced).content
    assert City.model_validate(call.input).name
    assert client.messages.parse(max_tokens=80, output_format=City, **ask).parsed_output.name


def test_schemathesis_finds_no_server_error(target, tmp_path):
    """On the tiny model, where a reply that runs to the end of its context is quick."""
    with server_process(target, "--max-model-len", 64) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--checks", "not_a_server_error,status_code_conformance", "--seed", "1"]
        command += ["--phases", "fuzzing", "--max-examples", "40", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
        paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    assert result.returncode == 0, result.stdout[-5000:]
    assert f"Tested: {sum(map(len, paths.values()))}\n" in result.stdout
