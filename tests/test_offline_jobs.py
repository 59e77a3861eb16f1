"""What `LLM` has for batch jobs, under vLLM's names."""

import asyncio
import json
import re
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel
from scipy.special import log_softmax

from outrider import LLM, RequestError, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import oracle_logits
from tests.support.running import FREE_ROWS, essence
from tests.support.speech import TEMPLATES, make_say

PARAMS = SamplingParams(max_tokens=12, seed=4, logprobs=0, ignore_eos=True)
CHATS = [[{"role": "user", "content": text}] for text in ("the herd", "the river")]
TOOL = {"type": "function", "function": {"name": "ride", "parameters": {"type": "object"}}}


class Crossing(BaseModel):
    river: Literal["high", "low"]
    together: bool


@pytest.fixture(scope="module")
def llm(target, draft):
    settings = {"chat_template": TEMPLATES["Hermes"], "quantization": "none"}
    with LLM(target, draft=draft, controls=FREE_ROWS, **settings) as llm:
        yield llm


def fitting(**structure):
    return SamplingParams(
        seed=1, max_tokens=80, structured_outputs=StructuredOutputsParams(**structure)
    )


def test_each_prompt_has_its_own_parameters_and_the_reply_that_it_has_alone(llm):
    each = [
        replace(PARAMS, n=3),
        fitting(json=Crossing),
        fitting(regex="[a-c]{5}"),
        fitting(json=json.dumps(Crossing.model_json_schema() | {"additionalProperties": False})),
        fitting(choice=["up", "down"]),
        fitting(grammar='root ::= "a"{2,3}'),
        replace(fitting(regex="[a-c]{5}"), n=2),
        replace(PARAMS, allowed_token_ids=[70, 71]),
    ]
    prompts = ["the", [5, 6], {"prompt": "herd"}, {"prompt_token_ids": [7]}, *"abcd"]
    replies = llm.generate(prompts, sampling_params=each)
    for prompt, params, reply in zip(prompts, each, replies, strict=True):
        alone = llm.generate(prompt, params)
        assert [*map(essence, reply.outputs)] == [*map(essence, alone.outputs)]
        assert [output.index for output in reply.outputs] == list(range(params.n))
    assert len({output.text for output in replies[0].outputs}) == 3
    assert all(Crossing.model_validate_json(replies[n].text) for n in (1, 3))
    assert re.fullmatch("[a-c]{5} (up|down) aaa?", " ".join(replies[n].text for n in (2, 4, 5)))
    assert set(replies[-1].token_ids) <= {70, 71}
    assert [(reply.prompt, reply.prompt_token_ids) for reply in replies[1:2]] == [(None, (5, 6))]
    assert replies[2].prompt == "herd"


def test_several_replies_come_from_every_method(llm):
    params = replace(PARAMS, n=2)
    expected = [output.text for output in llm.chat(CHATS[0], params).outputs]
    assert [each.text for each in asyncio.run(llm.achat(CHATS[0], params)).outputs] == expected
    chunks = list(llm.stream_chat(CHATS[0], params))
    assert ["".join(c.text for c in chunks if c.index == n) for n in (0, 1)] == expected


def test_a_list_of_conversations_is_a_batch(llm):
    assert [*map(essence, llm.chat(CHATS, PARAMS))] == [essence(llm.chat(c, PARAMS)) for c in CHATS]


def test_prompt_logprobs_are_the_models(llm, target):
    tokens = [5, 60, 70, 80]
    reply = llm.generate(tokens, replace(PARAMS, prompt_logprobs=2))
    first, *scores = reply.prompt_logprobs
    expected = log_softmax(oracle_logits(target, tokens)[:, :300], -1)[np.arange(3), tokens[1:]]
    assert first is None
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=0.01)
    assert reply.cumulative_logprob == pytest.approx(sum(each.logprob for each in reply.logprobs))


def test_a_tool_is_called_and_answered(llm, monkeypatch):
    call = '<tool_call>\n{"name": "ride", "arguments": {"to": 1}}\n</tool_call>'
    tokenizer = llm._service.model.tokenizer
    make_say(monkeypatch, tokenizer.pieces, f"<think>Far.</think>\n\nI go.\n{call}\n{call}")
    reply = llm.chat(CHATS[0], tools=[TOOL])
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("I go.", "Far.", "tool_calls")
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("ride", '{"to": 1}')] * 2
    assert list(llm.stream_chat(CHATS[0], tools=[TOOL]))[-1].tool_calls == reply.tool_calls
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "done"}
    again = llm.chat([*CHATS[0], reply.message, result], PARAMS, tools=[TOOL], tool_choice="none")
    assert f"<think>Far.</think>I go.{call}" in tokenizer.decode(again.prompt_token_ids)


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("7" * 600, PARAMS, "too long"),
        ("", PARAMS, "empty"),
        (None, PARAMS, "must be text"),
        ([9999], PARAMS, "token id 9999"),
        ({"text": "a"}, PARAMS, "one key"),
        ("a", {"n": 1}, "must be a SamplingParams"),
        ("a", fitting(regex="("), "cannot be enforced"),
    ],
)
def test_one_bad_prompt_is_named_and_nothing_runs(llm, prompt, params, cause):
    before = llm._service.stats().prompt_tokens
    with pytest.raises(RequestError, match=f"^prompt 2: .*{cause}"):
        llm.generate(["a", "b", prompt, "c"], [PARAMS, PARAMS, params, PARAMS])
    assert llm._service.stats().prompt_tokens == before


def test_a_prompt_that_fails_while_it_runs_is_named_too(llm):
    word = llm._service.model.tokenizer.decode([70])
    impossible = SamplingParams(allowed_token_ids=[70], bad_words=[word])
    with pytest.raises(RequestError, match=r"^prompt 1: .*leave no token"):
        llm.generate(["a", "b", "c"], [replace(PARAMS, n=2), impossible, PARAMS])


def test_other_mistakes_are_explained(llm):
    with pytest.raises(RequestError, match=r"^prompt 1: messages\[0\] needs a role"):
        llm.chat([CHATS[0], [{"content": "a"}]])
    with pytest.raises(RequestError, match="1 entries, for 2 prompts"):
        llm.chat(CHATS, [PARAMS])
    with pytest.raises(RequestError, match="tools must be in the form"):
        llm.chat(CHATS, tools=[print])
    with pytest.raises(TypeError, match="did you mean tools"):
        llm.chat(CHATS, tool=[TOOL])
    with pytest.raises(RequestError, match="exactly one of"):
        StructuredOutputsParams(regex="a", choice=["a"])
    for wrong in ({"grammar": ""}, {"json": int}, {"choice": np.array(["a", "b"])}):
        with pytest.raises(RequestError, match="must be"):
            StructuredOutputsParams(**wrong)


def test_progress_is_shown_on_a_terminal_or_when_asked_for(llm, capsys, monkeypatch):
    def shown(prompts, **options):
        llm.generate(prompts, PARAMS, **options)
        return "Generating for" in capsys.readouterr().err

    assert (shown(["a", "b"]), shown(["a", "b"], use_tqdm=True)) == (False, True)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert [shown(["a", "b"]), shown("a"), shown(["a", "b"], use_tqdm=False)] == [1, 0, 0]
