"""The public Python API."""

import asyncio
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from outrider import LLM, ConfigError, EngineError, RequestError, SamplingParams
from tests.support.checkpoints import edit_json
from tests.support.running import FREE_ROWS, essence

PARAMS = SamplingParams(max_tokens=24, seed=4, logprobs=1, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "the herd"}]
RENDERED = "<|im_start|>user\nthe herd<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def llm(target, draft):
    with LLM(target, draft=draft, controls=FREE_ROWS) as llm:
        yield llm


def test_every_way_to_ask_gives_the_same_reply(llm):
    expected = llm.generate(RENDERED, PARAMS)
    assert expected.stats.accepted_tokens > 0

    async def ask():
        whole = await asyncio.gather(llm.agenerate(RENDERED, PARAMS), llm.achat(MESSAGES, PARAMS))
        streams = llm.astream(RENDERED, PARAMS), llm.astream_chat(MESSAGES, PARAMS)
        return whole, [[chunk async for chunk in stream] for stream in streams]

    whole, streamed = asyncio.run(ask())
    for completion in [*whole, llm.chat(MESSAGES, PARAMS), *llm.generate([RENDERED] * 2, PARAMS)]:
        assert essence(completion) == essence(expected)
    streamed += list(llm.stream(RENDERED, PARAMS)), list(llm.stream_chat(MESSAGES, PARAMS))
    for chunks in streamed:
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert [c.finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_token_ids_as_prompts(llm):
    expected = essence(llm.generate([5, 6], PARAMS))
    assert essence(llm.generate(np.array([5, 6]), PARAMS)) == expected
    assert list(map(essence, llm.generate([[5, 6], (5, 6)], PARAMS))) == [expected] * 2
    assert llm.generate([], PARAMS) == []


def test_threads_share_one_model(llm):
    prompts = [f"the {number}" for number in range(12)]
    with ThreadPoolExecutor(6) as executor:
        replies = list(executor.map(lambda prompt: llm.generate(prompt, PARAMS), prompts))
    assert list(map(essence, replies)) == list(map(essence, llm.generate(prompts, PARAMS)))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (None, "text or a list"),
        ([300], "ids run from 0 to 299"),
        ([1.0], "token id 1.0"),
        ("\ud800", "not valid Unicode"),
        ([1] * 512, "512 tokens, which .* maximum context length is 512"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.stream(prompt)


def test_chat_needs_a_template_and_takes_one(own_copy, llm):
    edit_json(own_copy / "tokenizer_config.json", chat_template=None)
    with LLM(own_copy) as bare, pytest.raises(RequestError, match="no chat template"):
        bare.chat(MESSAGES)
    with LLM(own_copy, chat_template="Q: {{ messages[0].content }}") as given:
        assert essence(given.chat(MESSAGES, PARAMS)) == essence(llm.generate("Q: the herd", PARAMS))


@pytest.mark.parametrize("setting", [{"threads": 0}, {"speculation": "on"}, {"quantization": "q2"}])
def test_a_bad_setting_is_named(target, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        LLM(target, **setting)


def test_closing_or_dropping_a_model_ends_its_threads(target):
    before = set(threading.enumerate())
    closed, dropped = LLM(target, threads=2), LLM(target, threads=2)
    stream = dropped.stream("the", PARAMS)
    closed.close()
    del dropped
    assert list(stream)[-1].finish_reason == "length"
    del stream
    gc.collect()
    assert set(threading.enumerate()) <= before
    with pytest.raises(EngineError, match="closed"):
        closed.generate("the")


def test_closing_frees_the_weights(target):
    with LLM(target) as llm:
        runner = weakref.ref(llm._service.model.runner)
    gc.collect()
    assert runner() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_use_after_a_fork_is_an_error_and_not_a_hang(llm):
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        return
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(20)
    try:
        llm.generate("the", PARAMS)
    except EngineError:
        os._exit(7)
    finally:
        os._exit(1)


def test_a_stop_string_that_spells_a_special_token(llm):
    params = SamplingParams(max_tokens=9, logit_bias={1: 100}, stop="<|im_start|>")
    assert essence(llm.generate("the", params)) == ("", (1,), (), "stop")


def test_float32_on_the_cpu_is_not_quantized(target):
    def logprobs(**settings):
        with LLM(target, **settings) as llm:
            return llm.generate("the", SamplingParams(max_tokens=4, seed=1, logprobs=0)).logprobs

    assert logprobs(dtype="float32") == logprobs(quantization="none") != logprobs()
