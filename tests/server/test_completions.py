"""Choices, prompt lists, echo and the sampling fields beyond OpenAI's."""

import statistics

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.checkpoints import oracle_logits
from tests.support.running import client_of, events_of, random_tokens

BODY = {"prompt": "the river", "max_tokens": 30, "seed": 1, "ignore_eos": True}
LETTER_A, LETTER_B = 67, 68


def complete(http, **fields):
    response = http.post("/v1/completions", json=BODY | fields)
    assert response.status_code == 200, response.text
    return response.json()


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


@pytest.mark.parametrize("fields", [{"n": 4}, {"best_of": 4}, {"n": 2, "best_of": 4}])
def test_choices_speculate_and_equal_their_plain_selves(http, fields):
    fast, plain = complete(http, **fields), complete(http, speculation="off", **fields)
    assert fast["choices"] == plain["choices"]
    assert [choice["index"] for choice in fast["choices"]] == list(range(fields.get("n", 1)))
    assert fast["timings"]["draft_n_accepted"] > plain["timings"]["draft_n"] == 0
    assert fast["usage"]["completion_tokens"] == 120
    assert fast["usage"]["prompt_tokens"] == complete(http)["usage"]["prompt_tokens"]


def test_best_of_ranks_by_mean_logprob(http):
    varied = {"stop": ["a", "b", "c", "d", "e"], "max_tokens": 60}
    made = complete(http, n=8, logprobs=0, **varied)["choices"]
    means = {c["text"]: statistics.fmean(c["logprobs"]["token_logprobs"]) for c in made}
    best = complete(http, n=3, best_of=8, **varied)
    assert texts(best) == sorted(means, key=means.get, reverse=True)[:3]
    assert [choice["logprobs"] for choice in best["choices"]] == [None] * 3


@pytest.mark.parametrize("fields", [{"best_of": 2, "stream": True}, {"use_beam_search": True}])
def test_what_cannot_be_done_is_refused_before_it_is_queued(http, service, monkeypatch, fields):
    monkeypatch.setattr(service.loop, "submit", None)
    response = http.post("/v1/completions", json=BODY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize("prompts", [["the herd", "the rider"], [[5, 6], [7], [5, 6, 7]]])
def test_a_list_of_prompts_gets_each_ones_choices_in_a_row(http, prompts):
    alone = [complete(http, prompt=prompt, n=2, echo=True) for prompt in prompts]
    together = complete(http, prompt=prompts, n=2, echo=True)
    assert texts(together) == [text for reply in alone for text in texts(reply)]
    assert together["usage"]["total_tokens"] == sum(r["usage"]["total_tokens"] for r in alone)

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body = BODY | {"prompt": prompts, "n": 2, "echo": True} | streaming
    *events, last = events_of(http.post("/v1/completions", json=body))
    for index, text in enumerate(texts(together)):
        own = [c for event in events for c in event["choices"] if c["index"] == index]
        assert "".join(choice["text"] for choice in own) == text
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + ["length"]
    assert last["usage"]["total_tokens"] == together["usage"]["total_tokens"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_are_those_of_transformers(target, max_tokens):
    prompt = random_tokens(300)
    expected = log_softmax(oracle_logits(target, prompt)[:, :300], axis=-1)
    with client_of(target, quantization="none") as http:
        complete(http, prompt=prompt)
        reply = complete(http, prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens)
        [listed] = complete(http, prompt=prompt, prompt_logprobs=1)["choices"]
    columns = reply["choices"][0]["logprobs"]
    assert {len(column) for column in columns.values()} == {300 + max_tokens}
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    own = expected[range(299), prompt[1:]]
    np.testing.assert_allclose(columns["token_logprobs"][1:300], own, atol=1e-3)
    likeliest = [max(top.values()) for top in columns["top_logprobs"][1:300]]
    np.testing.assert_allclose(likeliest, expected[:299].max(axis=-1), atol=1e-3)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert reply["usage"]["completion_tokens"] == max_tokens
    by_id = [
        entry[str(t)]["logprob"]
        for t, entry in zip(prompt[1:], listed["prompt_logprobs"][1:], strict=True)
    ]
    assert by_id == columns["token_logprobs"][1:300]


def test_offsets_point_into_the_text_that_is_shown(http):
    fields = {"allowed_token_ids": [1, LETTER_A, LETTER_B], "temperature": 5}
    [choice] = complete(http, prompt="é the", echo=True, logprobs=0, **fields)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert "<|im_start|>" in tokens
    for token, offset in list(zip(tokens, offsets, strict=True))[2:]:
        assert token == "<|im_start|>" or choice["text"].startswith(token, offset)
    [shown] = texts(complete(http, prompt="é the", skip_special_tokens=False, **fields))
    assert shown == "".join(tokens[-30:])


@pytest.mark.parametrize("speculation", ["auto", "off"])
def test_a_bad_word_is_not_spelled_with_other_tokens(http, speculation):
    letters = [http.post("/tokenize", json={"content": c}).json()["tokens"][0] for c in " he"]
    fields = {"allowed_token_ids": letters, "temperature": 9, "max_tokens": 200, "n": 8}

    def words(**more):
        return " ".join(texts(complete(http, speculation=speculation, **fields, **more))).split()

    assert {"he", "hee"} <= set(words())
    assert not {"he", "hee"} & set(words(bad_words=["he", "hee"]))


@pytest.mark.parametrize("speculation", ["auto", "off"])
def test_bans_hold_at_every_position(http, speculation):
    def said(**fields):
        two = {"allowed_token_ids": [LETTER_A, LETTER_B], "temperature": 5, "max_tokens": 80}
        return texts(complete(http, speculation=speculation, **two, **fields))[0]

    assert all(pair in said() for pair in ("aa", "ab", "ba", "bb"))
    assert said(bad_words=["aa", "bb"]) in ("ab" * 40, "ba" * 40)
    assert said(logit_bias=[["a", False]]) == said(logit_bias={LETTER_A: False}) == "b" * 80
    assert said(stop="ab", include_stop_str_in_output=True) == said(stop="ab") + "ab"


def test_a_prompt_is_cut_only_on_request(http):
    prompt = random_tokens(40)
    cut = complete(http, prompt=prompt, truncate_prompt_tokens=7)
    assert (cut["usage"]["prompt_tokens"], texts(cut)) == (
        7,
        texts(complete(http, prompt=prompt[-7:])),
    )


def test_cached_tokens_are_reported_and_can_be_declined(http):
    prompt = random_tokens(50, seed=77)
    replies = [complete(http, prompt=prompt, cache_prompt=reuse) for reuse in (True, True, False)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 49, 0]
    assert (replies[1]["timings"]["cache_n"], replies[1]["timings"]["prompt_n"]) == (49, 1)
    assert texts(replies[0]) == texts(replies[1]) == texts(replies[2])
