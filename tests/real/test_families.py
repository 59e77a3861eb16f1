"""GPT-2 and Granite MoE with their real weights. Run with -s to see the figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from outrider import LLM, SamplingParams
from tests.support.running import FREE_ROWS, client_of, essence, loaded, run_in_chunks

pytestmark = pytest.mark.real_model

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "The lighthouse keeper climbed the stairs every evening, and every evening the lighthouse",
    "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n    return a - b\n\n\ndef",
]
REPLY_TOKENS = 24


@pytest.mark.parametrize("name", [GPT2, DISTILGPT2, GRANITE])
def test_logits_match_transformers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    with torch.no_grad():
        expected = np.vstack([oracle(torch.tensor([tokens])).logits[0] for tokens in prompts])
    del oracle
    with loaded(name, quantization="none", speculation="off") as model:
        assert [model.tokenizer.encode(prompt, True) for prompt in PROMPTS] == prompts
        actual = np.vstack([run_in_chunks(model.runner, tokens) for tokens in prompts])
    worst = np.abs(actual - expected).max()
    print(f"\n{name}: the largest difference in a logit is {worst:.1e}")
    assert worst < 3e-5 * np.abs(expected).max()


@pytest.mark.parametrize(("name", "draft"), [(GPT2, DISTILGPT2), (GRANITE, None)])
def test_speculation_is_exact(name, draft):
    greedy = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0, logprobs=2)
    with LLM(name, draft=draft, lookup=not draft, controls=FREE_ROWS) as llm:
        for params in (greedy, replace(greedy, temperature=0.8, seed=3)):
            fast = llm.generate(PROMPTS, params)
            plain = [llm.generate(prompt, replace(params, speculation="off")) for prompt in PROMPTS]
            assert list(map(essence, fast)) == list(map(essence, plain))
            assert sum(reply.stats.accepted_tokens for reply in fast) > 0


def test_granite_chats_and_calls_a_tool_once():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city", "parameters": city}
    tools = [{"type": "function", "function": function}]
    with client_of(GRANITE) as http:

        def ask(messages, **fields):
            body = {"messages": messages, "temperature": 0, "max_tokens": 150, **fields}
            [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
            return choice["message"], choice["finish_reason"]

        reply, reason = ask([{"role": "user", "content": "Name the capital of France."}])
        assert ("Paris" in reply["content"], reason) == (True, "stop")
        question = {"role": "user", "content": "What is the weather in Lisbon?"}
        reply, reason = ask([question], tools=tools)
        [call] = reply["tool_calls"]
        assert (call["function"]["arguments"], reason) == ('{"city": "Lisbon"}', "tool_calls")
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 23 degrees"}
        reply, reason = ask([question, reply, result], tools=tools)
        assert ("23" in reply["content"], reason) == (True, "stop")
