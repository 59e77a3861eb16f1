"""The page in a real headless Chromium."""

import re

import pytest

from tests.cluster.rig import fleet_of
from tests.server.page.driving import PHONE, expect, finished, submit
from tests.support.checkpoints import edit_json
from tests.support.running import listening, serving, wait_until

pytestmark = pytest.mark.browser

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
DIGIT = re.compile(r"\d")


def test_a_chat_keeps_markup_as_text_and_fills_the_charts(visit, url, say):
    say(MARKUP * 2)
    page = visit(url)
    page.get_by_role("button", name="Count from now").click()
    expect(page.locator("#acceptance")).to_contain_text("No drafts yet")
    submit(page, "chat", MARKUP, limit=200)
    reply = finished(page)
    assert page.locator(".question").text_content() == MARKUP
    assert reply.locator(".answer").text_content() == MARKUP * 2
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.ran") is None

    accepted = int(re.search(r"(\d+) of \d+ drafts accepted", reply.text_content())[1])
    assert 0 < reply.locator("[data-origin=lookup]").count() <= accepted
    expect(page.locator("#acceptance .column-bar").first).to_be_visible()
    expect(page.locator("#costs .usage").first).to_be_visible()
    expect(page.locator("#costs .dot")).to_have_count(16)
    expect(page.locator("#time .stack .solid")).to_be_visible()
    expect(page.locator("#load")).to_contain_text("running")
    assert "NaN" not in page.locator("#planner-view").inner_html()


def test_rejected_drafts_show_on_hover_and_by_keyboard(visit, url, say):
    say("0123456789 0123456x89 01234y")
    page = visit(url)
    submit(page, "chat", "the")
    marks, tooltip = finished(page).locator(".rejection"), page.get_by_role("tooltip")
    (mark := marks.filter(has_text=DIGIT).first).hover()
    expect(tooltip).to_contain_text(re.compile(f"drafted.+model wrote{mark.text_content()}$"))
    page.keyboard.press("Escape")
    expect(tooltip).to_be_hidden()
    page.mouse.move(0, 0)
    page.get_by_label("Message").focus()
    page.keyboard.press("Shift+Tab")
    expect(marks.first).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(marks.nth(1)).to_be_focused()
    expect(tooltip.locator("del").first).to_be_visible()
    left = tooltip.bounding_box()["x"]
    page.set_viewport_size({"width": 1600, "height": 720})
    wait_until(lambda: tooltip.bounding_box()["x"] > left)
    page.evaluate("location.hash = 'race'")  # as Back does, with no click
    expect(tooltip).to_be_hidden()


def test_the_race_ends_identical_and_each_run_starts_cold(visit, url, speculating):
    page = visit(f"{url}/#race", viewport={"width": 740, "height": 340})  # a phone on its side
    engine, bodies = speculating.loop.engine, []
    page.on("request", lambda request: bodies.append(request.post_data_json))
    cached = engine.cached_tokens
    page.locator("#race-view").get_by_label("Temperature").fill("1")
    submit(page, "race", "the herd follows the rider over the river " * 5)
    expect(page.locator(".verdict")).to_contain_text("✓ Identical")
    plain, speculative = (page.locator(".lane .answer").nth(side) for side in (0, 1))
    expect(page.locator(".verdict")).to_be_in_viewport()
    # On a noisy machine the verdict gains a paragraph, which pushes the replies down.
    ratio = 0.25 if page.locator(".verdict p").count() else 0.5
    expect(page.locator(".lane .scroller").last).to_be_in_viewport(ratio=ratio)
    assert plain.text_content() == speculative.text_content()
    assert plain.locator(".token:not([data-origin=target]), .rejection").count() == 0
    assert engine.cached_tokens == cached
    first, second = (body for body in bodies if body and "messages" in body)
    assert (first.pop("speculation"), second.get("speculation")) == ("off", None)
    assert first.pop("cache_salt") != second.pop("cache_salt")
    assert first == second


def test_the_race_would_notice_a_difference(visit, url):
    def reseed(route):
        body = route.request.post_data_json
        changes = {"seed": len(body.get("speculation", "")), "ignore_eos": True}
        route.continue_(post_data=body | changes)

    page = visit(f"{url}/#race", reduced_motion="reduce")
    page.route("**/page/reply", reseed)
    submit(page, "race", "the herd")
    expect(page.locator(".verdict")).to_contain_text("The replies differ")


def test_a_phone_behind_a_prefix_waits_for_the_model_and_asks_for_the_key(visit, speculating, say):
    def strip_prefix(route):
        assert "/prefix/" in route.request.url
        route.continue_(url=route.request.url.replace("/prefix/", "/", 1))

    say("0123456789 0123456x89")
    with listening(None, api_keys=["right"]) as server:
        options = {"refused": (401, 503), "prepare": lambda page: page.route("**/*", strip_prefix)}
        page = visit(f"{server.url}/prefix/", color_scheme="dark", **options, **PHONE)
        for key, outcome in (("wrong", "did not accept"), ("right", "Loading model")):
            page.get_by_role("dialog").get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(outcome)).to_be_visible()
        server.state.open(speculating)
        submit(page, "chat", "w" * 200)
        finished(page).locator(".rejection", has_text=DIGIT).last.tap()
        page.locator("body").dispatch_event("pointerover")  # as from a mouse that has not moved
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
        for view in ("Race", "Planner", "Chat"):
            page.get_by_role("link", name=view).tap()
            expect(page.locator(f"#{view.lower()}-view")).to_be_visible()
            assert page.evaluate(
                "[...document.querySelectorAll('html, .scroller')]"
                ".every(box => box.scrollWidth <= box.clientWidth)"
            )


def test_replicas_of_a_bare_model_say_what_is_missing(visit, own_copy):
    edit_json(own_copy / "tokenizer_config.json", chat_template=None)
    with serving(own_copy, threads=1) as service, fleet_of([service] * 2) as http:
        page = visit(str(http.base_url), refused=[400])
        expect(page.locator("#chat-view .notices")).to_contain_text("--chat-template")
        expect(page.locator("#chat-view .notices")).to_contain_text("--draft MODEL")
        expect(page.locator("#load")).to_contain_text("of 128 running")
        page.get_by_label("Replica").select_option("1")
        expect(page.locator("#load")).to_contain_text("of 64 running")

        submit(page, "chat", too_long := "7" * 600)
        expect(page.locator(".unsent .error")).to_contain_text("512")
        expect(page.get_by_label("Message")).to_have_value(too_long)
        submit(page, "chat", "the herd", limit=1)
        expect(page.locator(".reply .speed").last).to_contain_text("1 token")

        page.get_by_role("link", name="Race").click()
        for remote in http.remotes:
            remote.runs.clear()
        submit(page, "race", "the herd", limit=1)
        expect(page.locator(".verdict")).to_contain_text("Identical")
        assert sorted(len(remote.runs) for remote in http.remotes) == [0, 3]
