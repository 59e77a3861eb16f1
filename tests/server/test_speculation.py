"""What a request can tell the drafters, and what its reply says about them."""

import json

import httpx
import openai
import pytest

from tests.support.running import FREE_ROWS, server_process

BODY = {"prompt": "the", "max_tokens": 80, "seed": 5, "temperature": 1.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def lookup_only(target):
    with server_process(target, "--step-costs", FREE_ROWS.step_costs) as server:
        yield server.url


def complete(url, **fields):
    return httpx.post(f"{url}/v1/completions", json=BODY | fields, timeout=60).json()


def test_a_reply_explains_its_speculation_whole_or_streamed(http):
    reply = http.post("/v1/completions", json=BODY).json()
    report, timings = reply["speculation"], reply["timings"]
    assert report["tokens_per_step"] * report["steps"] == pytest.approx(79)
    assert report["estimated_gain"] > 0
    for counts in (report["by_drafter"].values(), report["by_position"]):
        assert sum(count["drafted"] for count in counts) == timings["draft_n"] > 0
        assert sum(count["accepted"] for count in counts) == timings["draft_n_accepted"]
    stream = http.post("/v1/completions", json=BODY | {"stream": True, "speculation": "off"}).text
    last = json.loads(stream.split("\n\n")[-3].removeprefix("data: "))
    assert last["speculation"]["stood_down"] == {"speculation_off": 79}


def test_an_earlier_reply_drafts_only_for_its_own_salt(lookup_only):
    replies = [complete(lookup_only, cache_salt=salt) for salt in ("ours", "theirs", None, "ours")]
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies)
    *cold, warm = (reply["timings"]["draft_n_accepted"] for reply in replies)
    assert max(cold) < 20 < 50 < warm


def test_a_reply_that_opted_out_is_not_remembered(lookup_only):
    complete(lookup_only, cache_salt="shy", speculation="off")
    assert complete(lookup_only, cache_salt="shy")["timings"]["draft_n_accepted"] < 20


def test_the_reply_memory_can_be_switched_off(target):
    with server_process(target, "--no-reply-memory", "--speculation", "fixed") as server:
        first, second = (complete(server.url)["timings"]["draft_n_accepted"] for _ in range(2))
    assert first == second < 20


@pytest.mark.parametrize("as_parts", [False, True])
def test_a_prediction_drafts_and_is_counted_in_the_usage(lookup_only, as_parts):
    client = openai.OpenAI(base_url=f"{lookup_only}/v1", api_key="none")
    # Digits, because they come back from text as the tokens that they were.
    digits = dict.fromkeys(map(str, range(18, 28)), 100)

    def ask(salt, **fields):
        return client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "the"}],
            max_tokens=80,
            seed=1,
            temperature=2,
            logit_bias=digits,
            extra_body={"cache_salt": f"{salt}{as_parts}"},
            **fields,
        )

    plain = ask("plain")
    text = plain.choices[0].message.content
    edited = text[:30] + "the river" + text[33:]
    content = (
        [{"type": "text", "text": t} for t in (edited[:9], edited[9:])] if as_parts else edited
    )
    fast = ask("fast", prediction={"type": "content", "content": content})
    assert fast.choices == plain.choices
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0
    assert fast.usage.completion_tokens_details.accepted_prediction_tokens > 50
    assert fast.usage.completion_tokens_details.rejected_prediction_tokens > 0


@pytest.mark.parametrize(
    "fields", [{"prediction": "text"}, {"prediction": {"content": 5}}, {"cache_salt": "s" * 2000}]
)
def test_a_bad_hint_gets_a_400_that_names_it(http, fields):
    response = http.post("/v1/completions", json=BODY | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(*fields)


@pytest.mark.parametrize("content", ["", "the " * 500_000], ids=["empty", "huge"])
def test_any_prediction_leaves_the_reply_alone(lookup_only, content):
    hinted = complete(lookup_only, prediction={"content": content})
    assert hinted["choices"] == complete(lookup_only)["choices"]
