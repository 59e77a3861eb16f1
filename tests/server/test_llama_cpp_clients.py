"""The routes and fields that llama.cpp's clients use beyond OpenAI's, and its server-wide flags."""

import pytest

from outrider.frontend.chat.named_templates import NAMED_TEMPLATES
from tests.frontend.chat.chats import rendered
from tests.support.running import client_of, events_of
from tests.support.speech import TEMPLATES, make_say

USER = {"role": "user", "content": "the"}
SHORT = {"max_tokens": 3, "temperature": 0}


def test_routes_work_without_v1(http):
    for route, body in [
        ("/chat/completions", {"messages": [USER]}),
        ("/responses", {"input": "a"}),
    ]:
        bare, usual = (http.post(v + route, json=body | SHORT).json() for v in ("", "/v1"))
        assert bare.keys() == usual.keys()
    assert http.get("/models").json() == http.get("/v1/models").json()


def test_an_unknown_route_says_what_is_served(http):
    response = http.post("/v1/chat/completion", json={})
    message = response.json()["error"]["message"]
    assert response.status_code == 404
    assert all(s in message for s in ("did you mean /v1/chat/completions?", "/infill", "/props"))
    assert http.get("/v1/chat/completions").status_code == 405


def test_the_applied_template_is_the_prompt_of_a_chat(http):
    prompt = http.post("/apply-template", json={"messages": [USER]}).json()["prompt"]
    chat = http.post("/v1/chat/completions", json={"messages": [USER]} | SHORT).json()
    body = {"prompt": [{"prompt_string": prompt}, prompt]} | SHORT
    texts = [each["content"] for each in http.post("/completion", json=body).json()]
    assert texts == [chat["choices"][0]["message"]["content"]] * 2
    counted = http.post("/v1/chat/completions/input_tokens", json={"messages": [USER]}).json()
    assert counted["input_tokens"] == chat["usage"]["prompt_tokens"]
    with_image = {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}}
    assert "takes only text" in http.post("/completion", json=with_image).json()["error"]["message"]


def test_a_key_of_logit_bias_is_an_id_or_else_text(http, service):
    def said(key):
        body = {"prompt": "a", "logit_bias": {key: 100}} | SHORT
        return http.post("/completion", json=body).json()["content"]

    assert said(" the") == " the" * 3
    assert said("70") == service.model.tokenizer.decode([70] * 3)


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_progress_rises_from_the_cache_to_the_whole_prompt(http, route):
    def progress_of(text):
        given = {"messages": [USER | {"content": text}]} if "chat" in route else {"prompt": text}
        body = given | SHORT | {"stream": True, "return_progress": True, "cache_salt": route}
        events = events_of(http.post(route, json=body), "data: [DONE]\n\n" * ("v1" in route))
        return [event["prompt_progress"] for event in events if "prompt_progress" in event]

    for text, is_cached in [("7" * 1200, False), ("7" * 2000, True)]:
        first, *_, last = reports = progress_of(text)
        done = [report["processed"] for report in reports]
        assert done == sorted(set(done))
        assert (done[0], done[-1], len(done) > 2) == (first["cache"], last["total"], True)
        assert (first["cache"] > 1000) == is_cached


def test_post_sampling_probs_are_those_that_are_drawn_from(http):
    body = {"prompt": "the", "n_predict": 4, "n_probs": 5, "top_k": 3, "seed": 1}
    raw, post = (
        http.post("/completion", json=body | {"post_sampling_probs": on}).json() for on in (0, 1)
    )
    assert raw["content"] == post["content"]
    for entry in post["completion_probabilities"]:
        top = {each["id"]: each["prob"] for each in entry["top_probs"]}
        assert (len(top), sum(top.values())) == (3, pytest.approx(1))
        assert entry["prob"] == pytest.approx(top[entry["id"]])


def test_the_other_samplers_are_taken_and_reported(http):
    body = {"prompt": "the", "n_predict": 12, "temperature": 0, "logit_bias": {"70": 20}}
    dry = {"dry_multiplier": 50, "dry_sequence_breakers": '["\\n"]', "return_tokens": True}
    reply = http.post("/completion", json=body | dry).json()
    assert 0 < reply["tokens"].count(70) < 12
    settings = reply["generation_settings"]
    assert (settings["dry_multiplier"], settings["dry_sequence_breakers"]) == (50, ["\n"])


def test_the_servers_template_variables_and_budget_yield_to_a_requests(target, monkeypatch):
    defaults = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_budget": 4}
    with client_of(target, chat_template=TEMPLATES["Hermes"], **defaults) as http:
        make_say(monkeypatch, http.service.model.tokenizer.pieces, "<think>0123456789</think>")

        def reasoning(**fields):
            body = {"messages": [USER], "max_tokens": 40} | fields
            [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
            return choice["message"].get("reasoning")

        shown = http.post("/apply-template", json={"messages": [USER]}).json()["prompt"]
        assert shown.endswith("<think></think>")
        assert reasoning(reasoning_effort="high") is None
        assert reasoning(reasoning_effort="high", thinking_token_budget=30) == "0123456789"
        assert reasoning(thinking_token_budget=30) is None


def test_a_named_template_ends_a_reply_where_it_ends_a_turn(target, monkeypatch):
    with client_of(target, chat_template="phi3") as http:
        make_say(monkeypatch, http.service.model.tokenizer.pieces, "So.<|end|>more")
        prompt = http.post("/apply-template", json={"messages": [USER]}).json()["prompt"]
        [choice] = http.post("/v1/chat/completions", json={"messages": [USER]}).json()["choices"]
    assert (prompt, choice["message"]["content"]) == (
        "<|user|>\nthe<|end|>\n<|assistant|>\n",
        "So.",
    )


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_named_template_shows_every_message_in_order(name):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"%s{n}"} for n, role in enumerate(roles)]
    text, _ = rendered(NAMED_TEMPLATES[name].source, *messages)
    assert [part[0] for part in text.split("%s")[1:]] == list("0123")
    assert text.endswith(NAMED_TEMPLATES[name].reply)
