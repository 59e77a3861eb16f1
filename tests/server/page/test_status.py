"""The page says when the server is down or its figures are old, and takes no noise for speed."""

import contextlib
import json
import re

import httpx
import pytest

from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.speculation.step import Reason
from tests.server.page.driving import PHONE, expect, finished, submit
from tests.support.pools import loaded_names, offer, pool_client
from tests.support.running import listening, serving

pytestmark = pytest.mark.browser

# A server that is loading or shutting down answers with this.
DOWN = [503]


@contextlib.contextmanager
def restarted(url, service):
    settings = ServerSettings(port=httpx.URL(url).port)
    with contextlib.closing(HttpServer(settings)) as server:
        server.state.open(service)
        yield


def test_counts_begin_afresh_after_a_restart(visit, target, say):
    """The new server has soon written more tokens than the old, but has verified fewer drafts."""
    say("0123456789 " * 4)
    with serving(target, speculation="fixed", threads=1) as old, listening(old) as server:
        page = visit(url := server.url, refused=DOWN)
        submit(page, "chat", "the")
        finished(page)
        expect(page.locator("#acceptance")).to_contain_text(re.compile(r"\d+ of \d+ accepted"))
        page.get_by_role("button", name="Count from now").click()
        expect(page.locator("#period")).to_contain_text(re.compile(r"since \d"))
    expect(page.locator("#period")).to_contain_text("Out of date")
    with serving(target, speculation="fixed", threads=1) as new, restarted(url, new):
        body = {"prompt": "the", "max_tokens": 100, "ignore_eos": True, "speculation": "off"}
        httpx.post(f"{url}/v1/completions", json=body, timeout=60).raise_for_status()
        expect(page.locator("#period")).to_have_text("All requests since the model was loaded")
        expect(page.get_by_role("button", name="Count from now")).to_be_enabled()
        expect(page.locator("#figures")).to_contain_text("tokens per step1.00")
        assert not re.search(r"(?<!\w)-\d|NaN", page.locator("#planner-view").inner_text())


def test_a_phone_says_that_the_server_is_down_and_when_it_is_back(visit, speculating):
    with listening(speculating) as server:
        page = visit(url := server.url, refused=DOWN, **PHONE)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.get_by_text("the server does not answer")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    with restarted(url, speculating):
        expect(page.locator("#trouble")).to_be_empty()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_a_phone_can_close_the_key_dialog_and_open_it_again(visit, speculating):
    with listening(speculating, api_keys=["right"]) as server:
        page = visit(server.url, refused=[401, *DOWN], **PHONE)
        page.get_by_role("button", name="Cancel").tap()
        for _ in range(2):
            page.wait_for_event("response", lambda response: response.status == 401)
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(page.get_by_text("needs an API key")).to_be_in_viewport()
        page.get_by_role("button", name="API key").tap()
        page.get_by_role("dialog").get_by_label("API key").fill("right")
        page.get_by_role("button", name="Connect").tap()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_a_race_shows_its_progress_and_says_that_the_planner_waits(visit, url, go_on):
    page = visit(f"{url}/#race", reduced_motion="reduce")
    submit(page, "race", "the", limit=40)
    plain = page.locator(".lane").first
    expect(plain.locator(".speed")).to_have_text("13 tokens timed")
    expect(plain.locator("progress")).to_have_js_property("value", 13 / 40)
    expect(plain.locator(".clock")).not_to_have_text(plain.locator(".clock").text_content())
    expect(page.locator("#period")).to_contain_text("Paused while the race is timed")
    expect(page.get_by_role("button", name="Count from now")).to_be_disabled()
    go_on.set()
    expect(page.locator(".verdict")).to_contain_text("✓ Identical")
    expect(page.locator("#period")).to_contain_text("All requests")


def test_a_race_that_hangs_says_that_the_server_is_gone(visit, url, go_on):
    page = visit(f"{url}/#race", **PHONE)
    submit(page, "race", "the", limit=40)
    expect(page.locator(".lane .speed").first).to_have_text("13 tokens timed")
    page.route("**/page/state*", lambda route: route.abort())
    expect(page.get_by_text("the server does not answer")).to_be_in_viewport()


def test_no_accepted_draft_means_no_speedup_and_the_planner_says_why(visit, target, say):
    say("0123456789")
    with serving(target, threads=1) as service, listening(service) as server:
        page = visit(f"{server.url}/#race", refused=DOWN, reduced_motion="reduce")
        submit(page, "race", "the", limit=8)
        expect(page.locator(".verdict")).to_contain_text("No drafts accepted, so no speedup")
        expect(page.locator("#acceptance")).to_contain_text("nothing could be guessed")


@pytest.mark.parametrize(
    ("seconds", "others", "verdict"),
    [
        (0.5, 0, "2.00× as fast"),  # noqa: RUF001
        (2.0, 0, "0.50× as fast"),  # noqa: RUF001
        (0.3, 0, "Too noisy to tell"),
        (0.5, 1, "Too busy to tell"),
    ],
)
def test_a_race_claims_only_what_its_drafts_explain(visit, url, say, seconds, others, verdict):
    """The plain run reads for 0.1 s and writes for 0.9. At 3 tokens a step, 0.4 is the least."""

    def retimed(route):
        for _ in range(others):
            httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=60)
        *events, last = re.findall("data: (.*)", route.fetch().text())
        last = json.loads(last)
        last["seconds"] = 1.0 if "speculation" in route.request.post_data_json else seconds
        last["timings"]["predicted_ms"], last["speculation"]["tokens_per_step"] = 900, 3
        route.fulfill(body="".join(f"data: {each}\n\n" for each in (*events, json.dumps(last))))

    say("0123456789 0123456789")
    page = visit(f"{url}/#race", reduced_motion="reduce")
    page.route("**/page/reply", retimed)
    submit(page, "race", "the")
    expect(page.locator(".verdict")).to_contain_text(f"{verdict} ✓ Identical")


def test_the_planner_says_in_words_why_nothing_was_drafted(visit, url):
    def idle(route):
        state = route.fetch().json()
        state["engines"]["0"]["totals"]["stood_down"] = {Reason.CATCH_UP: 9}
        route.fulfill(json=state)

    page = visit(url, prepare=lambda page: page.route("**/page/state*", idle))
    expect(page.locator("#acceptance")).to_contain_text("would spend longer reading this prompt")
    page.unroute_all(behavior="wait")


def test_the_picker_chooses_the_model_and_loads_none_by_itself(visit, target, draft):
    with pool_client(offer("first", target), offer("<b>second</b>", draft)) as http:
        page = visit(http.url)
        expect(page.get_by_label("Model")).to_have_value("first")
        page.get_by_label("Model").select_option("<b>second</b>")
        expect(page).to_have_title("Outrider: <b>second</b>")
        expect(page.locator("#chat-view .notices")).to_contain_text("This model is not loaded")
        assert loaded_names(http) == set()
        submit(page, "chat", "the")
        finished(page)
        assert loaded_names(http) == {"<b>second</b>"}
        expect(page.locator("#summary")).to_contain_text(str(draft))
        page.get_by_label("Model").select_option("first")
        expect(page.locator("#period")).to_contain_text("not loaded")
        expect(page.locator("#summary")).to_be_empty()
