"""The page's files and routes, without a browser."""

import re
from collections import Counter

import httpx
import pytest

from outrider.server.banner import banner
from outrider.server.http.page_routes import files_by_path
from outrider.server.settings import ServerSettings
from tests.support.running import FakeDrafter, client_of, events_of, listening
from tests.support.speech import make_say

SALT = "0123456789abcdef" * 2
MESSAGES = [{"role": "user", "content": "the herd"}]
SAMPLED = {"messages": MESSAGES, "seed": 3, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def lookup_alone(target):
    with client_of(target, speculation="fixed", max_draft_tokens=8, threads=1) as http:
        yield http


def reply(http, **body):
    """Return a reply's spans and its last event."""
    response = http.post("/page/reply", json={"cache_salt": SALT, "stream": True} | body)
    events = events_of(response, terminator="")
    return [span for event in events for span in event["spans"]], events[-1]


def test_every_file_is_served_and_reached_by_relative_urls_alone(http):
    found, waiting = set(), ["/"]
    while waiting:
        found.add(path := waiting.pop())
        response = http.get(path).raise_for_status()
        assert "default-src 'none'" in response.headers["content-security-policy"]
        for link in re.findall(r'(?:src=|href=|from )"([^"#]+)"', response.text):
            assert re.fullmatch(r"(\.|page)/[\w.]+", link)
            waiting += {response.url.join(link).path} - found
    assert found == files_by_path().keys()
    assert http.get("/page/main.js").headers["content-type"].startswith("text/javascript")
    assert http.get("/page/routes.py").status_code == 404


def test_an_unchanged_file_is_not_sent_again(http):
    etag = http.get("/").headers["etag"]
    assert http.get("/", headers={"if-none-match": etag}).status_code == 304
    assert http.get("/page/main.js", headers={"if-none-match": etag}).status_code == 200


def test_a_reply_is_the_apis_own_with_the_origin_of_each_token(http):
    spans, last = reply(http, **SAMPLED)
    plain = http.post("/v1/chat/completions", json=SAMPLED | {"speculation": "off"}).json()
    assert "".join(span["text"] for span in spans) == plain["choices"][0]["message"]["content"]
    drafters = {span["position"]: span["drafter"] for span in spans}
    assert list(drafters) == list(range(60))
    counts = last["speculation"]["by_drafter"]
    accepted = Counter({name: count["accepted"] for name, count in counts.items()})
    assert Counter(filter(None, drafters.values())) == accepted > Counter()
    assert any(span["rejected"] for span in spans)


def test_a_reply_may_be_whole(http):
    whole = http.post("/page/reply", json=SAMPLED | {"cache_salt": SALT}).json()
    assert {span["position"] for span in whole["spans"]} == set(range(len(whole["tokens"])))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": "the"}, "cache_salt"),
        ({"prompt": "the", "cache_salt": "team"}, "cache_salt"),
        ({"cache_salt": SALT}, "messages"),
        ({"cache_salt": SALT, "messages": []}, "messages"),
        ({"cache_salt": SALT, "prompt": "the", "messages": MESSAGES}, "messages"),
        ({"cache_salt": SALT, "prompt": "the", "n": 2}, "n"),
    ],
)
def test_a_bad_body_is_refused_by_name(http, body, param):
    response = http.post("/page/reply", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_rejected_drafts_quote_only_the_pages_own_conversation(lookup_alone, monkeypatch):
    http, salt = lookup_alone, SALT[::-1]
    pieces = http.service.model.tokenizer.pieces

    def say(text, route, **body):
        make_say(monkeypatch, pieces, text)
        return http.post(route, json={"prompt": "the", "max_tokens": 40} | body).json()

    def rejected_drafts():
        spans = say("0123456ZZZ", "/page/reply", cache_salt=salt)["spans"]
        return "".join(run["text"] for span in spans for run in span["rejected"])

    say("0123456789", "/v1/completions")
    say("0123456789", "/v1/completions", cache_salt=salt)
    say("0123456789", "/page/reply", cache_salt=SALT)
    assert "7" not in rejected_drafts()
    salt = salt.upper()  # whose memory has not yet seen the other ending
    say("0123456789", "/page/reply", cache_salt=salt)
    assert "7" in rejected_drafts()


def test_a_custom_drafters_rejected_text_is_withheld(target):
    with client_of(target, [FakeDrafter(lambda query: [70])], speculation="fixed") as http:
        spans, _ = reply(http, **SAMPLED)
    runs = [run for span in spans for run in span["rejected"]]
    assert runs
    assert all(run == {"drafter": "fake", "text": None} for run in runs)


def test_the_state_counts_what_replies_report_and_holds_none_of_their_text(http, draft):
    before = http.get("/page/state").json()["engines"]["0"]["totals"]
    _, last = reply(http, prompt="a secret word", max_tokens=30, ignore_eos=True)
    response = http.get("/page/state")
    state = response.json()
    [engine] = state["engines"].values()

    def growth(name):
        return sum(engine["totals"][name].values()) - sum(before[name].values())

    assert growth("steps_by_rows") == last["speculation"]["steps"]
    assert growth("verified_at") == growth("verified_by") == last["timings"]["draft_n"]
    assert growth("accepted_at") == last["timings"]["draft_n_accepted"]
    assert engine["totals"]["kept"] - before["kept"] == growth("accepted_by")
    assert 0 < engine["pass_seconds"][0] <= engine["pass_seconds"][-1]
    assert (state["drafters"]["lookup"], state["drafters"][str(draft)]) == ("lookup", "model")
    assert "secret" not in response.text


def test_only_the_files_are_open_without_the_key(speculating):
    with listening(speculating, api_keys=["key"]) as server:
        assert httpx.get(server.url).status_code == 200
        assert httpx.get(f"{server.url}/page/main.js").status_code == 200
        assert httpx.get(f"{server.url}/page/state").status_code == 401
        assert httpx.post(f"{server.url}/page/reply", json={}).status_code == 401
        assert httpx.get(f"{server.url}/page/state", headers={"x-api-key": "key"}).is_success


def test_it_can_be_switched_off_and_is_no_part_of_the_api(speculating, http):
    with listening(speculating, page=False) as server, httpx.Client(base_url=server.url) as off:
        for path in ("/", "/page/main.js", "/page/state"):
            assert off.get(path).status_code == 404
        assert off.post("/page/reply", json={}).status_code == 404
        assert off.get("/openapi.json").json() == http.get("/openapi.json").json()


@pytest.mark.parametrize("page", [True, False])
def test_the_banner_names_the_page_if_it_is_on(speculating, page):
    text = banner([], speculating.model, "http://here", ServerSettings(page=page))
    assert ("Page      http://here/ " in text) == page
