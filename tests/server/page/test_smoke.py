"""A chat streams and fills the charts in Firefox, and behind nginx with a path prefix."""

import re

import pytest

from tests.server.page.driving import expect, finished, submit
from tests.server.page.programs import firefox, nginx
from tests.support.running import wait_until

pytestmark = pytest.mark.browser

# What `go_on` makes the model say, as far as 40 tokens go.
REPLY = ("0123456789\n" + "1\n" * 60)[:40]
FIGURES = re.compile(r"\d+ tokens/s 40 tokens [1-9]\d* of \d+ drafts accepted")
CHARTS = ("#acceptance .column-bar", "#costs .dot", "#time .stack .solid")


def test_firefox(url, go_on, tmp_path):
    with firefox(tmp_path) as tab:
        tab.open(url)
        wait_until(lambda: tab.count_visible("#chat-view .primary:enabled"))
        tab.type("#chat-view [name=limit]", "40")
        tab.type("#chat-view textarea", "the herd\n")
        wait_until(lambda: tab.text(".reply .answer").startswith("01234"))
        assert len(tab.text(".reply .answer")) < len(REPLY)
        go_on.set()
        wait_until(lambda: FIGURES.search(tab.text(".reply .speed")))
        assert (tab.text(".question"), tab.text(".reply .answer")) == ("the herd", REPLY)
        assert tab.count_visible(".reply [data-origin=lookup]")
        wait_until(lambda: all(map(tab.count_visible, CHARTS)))
        assert "NaN" not in tab.text("#planner-view")
        assert tab.console == []


def test_nginx_with_a_path_prefix(visit, url, go_on, tmp_path):
    """The reply's start shows while its end is held back, so nginx does not buffer the stream."""
    with nginx(url, tmp_path) as proxied:
        page = visit(proxied)
        submit(page, "chat", "the herd", limit=40)
        expect(page.locator(".reply .answer")).to_contain_text("01234")
        assert len(page.locator(".reply .answer").text_content()) < len(REPLY)
        go_on.set()
        reply = finished(page)
        assert reply.locator(".answer").text_content() == REPLY
        expect(reply.locator(".speed")).to_contain_text(FIGURES)
        for chart in CHARTS:
            expect(page.locator(chart).first).to_be_visible()
