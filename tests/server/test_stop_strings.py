"""A stop string that holds a special token ends the reply in every dialect, amid a draft too."""

import pytest

from outrider import SamplingParams
from tests.support.running import FakeDrafter, client_of, events_of
from tests.support.speech import make_say

SAID = "the river\n<|im_start|>user\nthe herd"
STOP = "\n<|im_start|>user"
MESSAGES = [{"role": "user", "content": "the"}]


@pytest.fixture(scope="module")
def client(target):
    """Its drafter knows all that will be said, so the stop string lies inside one draft."""

    def guess(query):
        said = len(query.sequence.tokens) - query.sequence.prompt_length
        return client.service.model.tokenizer.encode(SAID, False)[said:][: query.limit]

    settings = {"speculation": "fixed", "max_draft_tokens": 16}
    with client_of(target, [FakeDrafter(guess)], **settings) as client:
        yield client


@pytest.fixture(autouse=True)
def _say(client, monkeypatch):
    make_say(monkeypatch, client.service.model.tokenizer.pieces, SAID)


def texts_in(value, key):
    if isinstance(value, dict):
        own = value.get(key)
        return [own] if isinstance(own, str) else texts_in(list(value.values()), key)
    return [t for each in value for t in texts_in(each, key)] if isinstance(value, list) else []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "key"),
    [
        ("/v1/completions", {"prompt": "the", "stop": [STOP]}, "text"),
        ("/v1/chat/completions", {"messages": MESSAGES, "stop": STOP}, "content"),
        (
            "/v1/messages",
            {"messages": MESSAGES, "stop_sequences": [STOP], "max_tokens": 40},
            "text",
        ),
        ("/v1/responses", {"input": "the", "stop": [STOP]}, "text"),
        ("/completion", {"prompt": "the", "stop": [STOP]}, "content"),
    ],
)
def test_every_route_stops(client, route, body, key, stream):
    response = client.post(route, json=body | {"stream": stream})
    assert response.status_code == 200, response.text
    if not stream:
        replies = [response.json()]
    else:
        replies = events_of(response, "data: [DONE]\n\n" * route.endswith("completions"))
        key = "delta" if route == "/v1/responses" else key
    assert "".join(texts_in(replies, key)) == "the river"


def test_the_drafted_tokens_after_the_stop_string_are_dropped(client):
    service = client.service
    [fast], [plain] = (
        service.complete([[5]], SamplingParams(stop=STOP, speculation=mode))
        for mode in ("auto", "off")
    )
    assert service.model.tokenizer.decode(fast.token_ids) == "the river" + STOP
    assert (fast.text, fast.token_ids, fast.finish_reason) == (plain.text, plain.token_ids, "stop")
    assert fast.stats.drafted_tokens > fast.stats.accepted_tokens > 2
