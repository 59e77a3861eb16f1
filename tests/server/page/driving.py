"""Helpers for the tests in Chromium. Without Playwright, importing this module skips them."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def submit(page, view, text, limit=60):
    form = page.locator(f"#{view}-view form")
    form.get_by_label("Max tokens").fill(str(limit))
    form.locator("textarea").fill(text)
    form.get_by_role("button", name={"chat": "Send", "race": "Race"}[view]).click()


def finished(page):
    expect(page.locator(".reply .speed").last).to_contain_text("drafts accepted")
    return page.locator(".reply").last


def bodies_sent(page):
    """Returns a list that gains the body of each request for a reply."""
    bodies = []
    page.on("request", lambda it: it.post_data and bodies.append(it.post_data_json))
    return bodies
