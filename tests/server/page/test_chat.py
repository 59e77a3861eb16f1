"""The chat shows what the model is sent, loses no typed text, and keeps its end in view."""

import contextlib
import threading

import pytest

from tests.server.page.driving import PHONE, bodies_sent, expect, finished, submit
from tests.support.checkpoints import edit_json
from tests.support.running import listening, serving, wait_until
from tests.support.speech import TEMPLATES, make_say

pytestmark = pytest.mark.browser

BELOW = "box => box.scrollHeight - box.scrollTop - box.clientHeight"


def assert_the_screen_is_sent(page, turns):
    """Sends one more message, and checks that its request holds just the text on screen."""
    bodies = bodies_sent(page)
    submit(page, "chat", "next", limit=1)
    expect(page.locator(".reply .speed").last).to_contain_text("1 token")
    on_screen = page.locator(".question, .answer").all_text_contents()[:-1]
    assert [message["content"] for message in bodies[-1]["messages"]] == on_screen
    assert len(on_screen) == 2 * turns + 1
    return bodies[-1]["messages"]


@contextlib.contextmanager
def replies_held(page):
    """Requests for a reply get no answer meanwhile."""
    held = []
    page.route("**/page/reply", lambda route: held.append(route))
    yield
    for route in held:
        route.abort()
    page.unroute("**/page/reply")


def start_and_pause(page, text="the"):
    submit(page, "chat", text, limit=200)
    expect(page.locator(".reply .answer").last).to_contain_text("01234")


def test_a_stopped_reply_ends_on_the_server_and_is_sent_as_shown(visit, url, speculating, go_on):
    page, scheduler = visit(url), speculating.loop.engine.scheduler
    start_and_pause(page)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply .speed")).to_contain_text("Stopped")
    wait_until(lambda: all(request.cancelled for request in scheduler.running))
    go_on.set()
    wait_until(lambda: not scheduler.running)
    assert_the_screen_is_sent(page, turns=1)


@pytest.mark.parametrize("typed_since", ["", "and more"])
def test_a_message_stopped_before_its_first_token_returns_to_the_box(visit, url, typed_since):
    page = visit(url)
    with replies_held(page):
        submit(page, "chat", "the herd")
        page.get_by_label("Message").fill(typed_since)
        page.keyboard.press("Escape")
        expect(page.get_by_label("Message")).to_have_value(f"the herd\n\n{typed_since}".strip())
    expect(page.locator(".unsent")).to_contain_text("back in the box")
    expect(page.locator(".welcome")).to_be_visible()
    assert_the_screen_is_sent(page, turns=0)
    expect(page.locator(".unsent")).to_be_empty()


def test_neither_a_double_click_nor_enter_in_a_setting_stops_a_reply(visit, url, go_on):
    page = visit(url)
    page.get_by_label("Message").fill("the")
    page.locator("#chat-view").get_by_label("Max tokens").fill("40")
    page.get_by_role("button", name="Send").dblclick()
    page.locator("#chat-view").get_by_label("Temperature").press("Enter")
    go_on.set()
    expect(page.locator(".reply .speed")).to_contain_text("cut off at the limit")
    assert_the_screen_is_sent(page, turns=1)


@pytest.mark.parametrize("meanwhile", ["Chat", "Planner"])
def test_a_turn_cut_off_by_a_failure_is_in_sight_and_sent_as_shown(visit, url, go_on, meanwhile):
    page = visit(url, **PHONE)
    start_and_pause(page, "the\n" * 10)
    page.get_by_role("link", name=meanwhile).tap()
    expect(page.locator(f"#{meanwhile.lower()}-view")).to_be_visible()
    go_on.set()
    expect(page.locator(".reply .error")).to_contain_text("Failed")
    page.get_by_role("link", name="Chat").tap()
    expect(page.locator(".reply .error")).to_be_in_viewport()
    assert_the_screen_is_sent(page, turns=1)
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)


def test_a_turn_cut_off_by_a_shutdown_says_so_and_is_sent_after_the_restart(
    visit, target, speculating, go_on
):
    with serving(target, threads=1) as old, listening(old) as server:
        page = visit(server.url, refused=[503])
        start_and_pause(page)
        (closing := threading.Thread(target=old.loop.close)).start()
        wait_until(lambda: not old.loop.alive)
        go_on.set()
        closing.join()
        expect(page.locator(".reply .error")).to_contain_text("shut down before the reply was")
        expect(page.locator("#trouble")).to_contain_text("not ready: the engine has stopped")
        expect(page.get_by_role("button", name="Try again")).to_be_disabled()
        server.state.open(speculating)
        expect(page.get_by_role("button", name="Try again")).to_be_enabled()
        assert_the_screen_is_sent(page, turns=1)


@pytest.mark.parametrize(("at_stake", "asks"), [("nothing", 0), ("typed text", 1), ("a turn", 1)])
def test_a_reload_asks_before_it_loses_anything(visit, url, at_stake, asks):
    page, dialogs = visit(url), []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    page.get_by_label("Message").click()
    if at_stake == "typed text":
        page.keyboard.type("the")
    elif at_stake == "a turn":
        submit(page, "chat", "the", limit=1)
        expect(page.locator(".reply .speed")).to_contain_text("1 token")
    page.reload()
    assert dialogs == ["beforeunload"] * asks


def test_trying_again_replaces_the_turn_that_failed(visit, url, go_on, say):
    page = visit(url)
    go_on.set()
    start_and_pause(page)
    expect(page.locator(".reply .error")).to_contain_text("Failed")
    say("7")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".reply .answer")).to_have_text("7")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert_the_screen_is_sent(page, turns=1)


@pytest.mark.parametrize(("said", "reasoning"), [("", None), ("<think>hmm", "hmm")])
def test_a_turn_with_no_answer_is_sent_too(visit, own_copy, monkeypatch, said, reasoning):
    edit_json(own_copy / "tokenizer_config.json", chat_template=TEMPLATES["Hermes"])
    with serving(own_copy, threads=1) as service, listening(service) as server:
        make_say(monkeypatch, service.model.tokenizer.pieces, said)
        page = visit(server.url)
        submit(page, "chat", "the")
        expect(page.locator(".reply .speed")).to_contain_text("token")
        _, reply, _ = assert_the_screen_is_sent(page, turns=1)
    assert reply.get("reasoning_content") == reasoning


def test_prompts_that_a_bare_model_is_no_longer_sent_are_folded_away(visit, own_copy):
    edit_json(own_copy / "tokenizer_config.json", chat_template=None)
    with serving(own_copy, threads=1) as service, listening(service) as server:
        page = visit(server.url)
        bodies = bodies_sent(page)
        for prompt in ("the herd", "the rider"):
            submit(page, "chat", prompt, limit=1)
            expect(page.locator(".reply .speed").last).to_contain_text("1 token")
        expect(page.locator(".question:visible")).to_have_text([bodies[-1]["prompt"]])
        page.get_by_text("no longer sent").click()
        expect(page.locator(".question:visible")).to_have_text(["the herd", "the rider"])


def test_an_example_leaves_typed_text_alone(visit, url, say):
    say("0123456789 0123456789")
    page = visit(url, reduced_motion="reduce")
    bodies = bodies_sent(page)
    page.get_by_label("Message").fill("mine")
    page.get_by_role("button", name="Explain something").click()
    finished(page)
    expect(page.get_by_label("Message")).to_have_value("mine")
    expect(page.locator(".question")).to_have_text(bodies[-1]["messages"][0]["content"])

    page.get_by_role("link", name="Race").click()
    box = page.get_by_label("Prompt to race")
    page.get_by_role("button", name="Write a function").click()
    expect(page.locator(".verdict")).to_contain_text("Identical")
    expect(box).to_have_value(bodies[-1]["messages"][0]["content"])
    expect(page.locator(".raced")).to_be_hidden()
    box.fill("mine")
    page.get_by_role("button", name="Explain something").click()
    expect(page.locator(".raced")).to_contain_text("Why is the sky blue?")
    expect(box).to_have_value("mine")


@pytest.mark.parametrize("change", ["paste", "keyboard", "formatting", "scroll up"])
def test_only_scrolling_up_stops_the_view_following_a_reply(visit, url, go_on, change):
    page = visit(url, **PHONE)
    scroller = page.locator("#chat-view .scroller")
    start_and_pause(page, "the\n" * 30)
    if change == "paste":
        page.get_by_label("Message").fill("pasted\n" * 20)
        page.keyboard.type("and typed")
    elif change == "keyboard":
        page.set_viewport_size({"width": 360, "height": 400})
    elif change == "formatting":
        page.get_by_role("switch").tap()
    else:
        scroller.evaluate("box => box.scrollTop -= 30")
    go_on.set()
    expect(page.locator(".reply .error")).to_contain_text("Failed")
    if change == "scroll up":
        assert scroller.evaluate(BELOW) > 300
    else:
        wait_until(lambda: scroller.evaluate(BELOW) < 2)
