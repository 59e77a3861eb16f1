import contextlib
import threading

import pytest

from outrider.api.errors import EngineError
from outrider.sampling.sampler import Sampler
from tests.server.page.programs import find_program
from tests.support.running import listening, serving, wait_until
from tests.support.speech import make_say

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
# The browser asks no DNS server, and can reach nothing but this machine.
NAMES = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@pytest.fixture(scope="module")
def speculating(target, draft):
    """Serve with every draft token verified, so there are drafts to show however busy it is."""
    with serving(target, draft=str(draft), speculation="fixed", threads=1) as service:
        yield service


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = find_program("chromium")
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{feature}" for feature in QUIET]
        flags += ["--no-proxy-server", f"--host-resolver-rules={NAMES}"]
        with contextlib.closing(driver.chromium.launch(executable_path=path, args=flags)) as it:
            yield it


@pytest.fixture(scope="module")
def url(speculating):
    with listening(speculating) as server:
        yield server.url


@pytest.fixture
def visit(browser):
    """Opens a page. The console must stay empty, apart from the statuses that are `refused`."""
    complaints = []

    def visit(url, refused=(), prepare=lambda page: None, **options):
        def note(message):
            # The page polls, so it may outlive a server that its test has closed.
            expected = ["net::ERR_", *(f"status of {status}" for status in refused)]
            if not any(words in message.text for words in expected):
                complaints.append(message.text)

        page = pages.enter_context(contextlib.closing(browser.new_page(**options)))
        page.on("console", note)
        page.on("pageerror", complaints.append)
        prepare(page)
        page.goto(url)
        return page

    with contextlib.ExitStack() as pages:
        yield visit
    assert complaints == []


@pytest.fixture
def say(speculating, monkeypatch):
    return lambda text: make_say(monkeypatch, speculating.model.tokenizer.pieces, text)


@pytest.fixture
def go_on(speculating, say, monkeypatch):
    """A reply of many lines pauses near its start until this is set, and fails near its end."""
    wait_until(lambda: not speculating.loop.engine.scheduler.running)
    say("0123456789\n" + "1\n" * 60)
    sample, go_on = Sampler.sample, threading.Event()

    def is_in_the_way():
        """A closed page's last request may arrive after the next test has begun."""
        loop = speculating.loop
        return loop._arrivals and all(each.cancelled for each in loop.engine.scheduler.running)

    def pausing(sampler, *row):
        if len(sampler._reply) > 12:
            wait_until(lambda: go_on.is_set() or is_in_the_way(), 60)
        if len(sampler._reply) > 80:
            raise EngineError("out of luck")
        return sample(sampler, *row)

    monkeypatch.setattr(Sampler, "sample", pausing)
    yield go_on
    go_on.set()
