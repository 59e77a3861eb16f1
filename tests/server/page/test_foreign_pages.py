"""Which web pages can call a server that has no key. Every name under `.test` leads to loopback."""

import contextlib
import http.server
import json
import threading

import httpx
import pytest

from tests.server.page.driving import expect, submit
from tests.support.running import listening

pytestmark = pytest.mark.browser

BODY = json.dumps({"prompt": "the herd", "max_tokens": 1})
# The ways to POST that need no CORS preflight. Each is a script with `url` and `body`.
UNASKED = {
    "fetch": "fetch(url, { method: 'POST', body, mode: 'no-cors' })",
    "beacon": "navigator.sendBeacon(url, body)",
    "form": """
        const form = Object.assign(document.createElement("form"), {
          action: url, method: "POST", enctype: "text/plain"
        });
        // A form puts "=" between a field's name and its value, so that goes inside the prompt.
        const [name, value] = body.split(" herd");
        form.append(Object.assign(document.createElement("input"), { name, value }));
        document.body.appendChild(form).submit();
    """,
}


class BlankSite(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        if self.path == "/sandboxed":  # whose requests have the origin "null"
            self.send_header("content-security-policy", "sandbox allow-scripts allow-forms")
        self.end_headers()
        self.wfile.write(b"<p>Another site")


def proxy_to(url, keeps_host):
    """Serves `url` under /llm/, as nginx does by default or, with `keeps_host`, as Caddy does."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def relay(self):
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            if keeps_host:
                headers |= {"Host": self.headers["Host"], "X-Forwarded-For": "127.0.0.1"}
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            address = url + self.path.removeprefix("/llm")
            answer = httpx.request(self.command, address, headers=headers, content=body, timeout=60)
            self.send_response(answer.status_code)
            self.send_header("content-type", answer.headers["content-type"])
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = relay  # noqa: N815

    return Proxy


@contextlib.contextmanager
def hosting(handler):
    """Serve `handler` on loopback, and yield the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def site_port():
    with hosting(BlankSite) as port:
        yield port


@pytest.fixture
def tab(browser):
    """Open a tab whose console may complain, as it must about these pages."""
    with contextlib.closing(browser.new_page()) as page:
        yield page


def status_of_unasked_post(tab, way, url):
    with tab.expect_response(url) as answered:
        tab.evaluate(f"([url, body]) => {{ {UNASKED[way]} }}", [url, BODY])
    if way == "form":
        tab.wait_for_url(url)
    return answered.value.status


def assert_it_chats(page):
    submit(page, "chat", "the herd", limit=1)
    expect(page.locator(".reply .speed")).to_contain_text("1 token")


@pytest.mark.parametrize("site", ["foreign.test:{}/", "127.0.0.1:{}/", "foreign.test:{}/sandboxed"])
def test_a_foreign_pages_post_runs_nothing(tab, url, speculating, site_port, site):
    engine = speculating.loop.engine
    before = engine.prompt_tokens
    for way in UNASKED:
        tab.goto(f"http://{site.format(site_port)}")
        assert status_of_unasked_post(tab, way, f"{url}/v1/completions") == 403, way
    assert engine.prompt_tokens == before


@pytest.mark.parametrize("others", [[], ["http://app.test"]])
def test_a_foreign_page_cannot_pass_for_ours(tab, speculating, site_port, others):
    posing = """([url, body, mode]) =>
      fetch(url, { method: "POST", body, mode, headers: { "x-outrider-page": "1" } })
        .then((answer) => answer.type, () => "blocked")"""
    engine = speculating.loop.engine
    before = engine.prompt_tokens
    with listening(speculating, allowed_origins=others) as server:
        tab.goto(f"http://foreign.test:{site_port}/")
        url = f"{server.url}/v1/completions"
        assert tab.evaluate(posing, [url, BODY, "cors"]) == "blocked"
        assert tab.evaluate(posing, [url, BODY, "no-cors"]) == "opaque"
    assert engine.prompt_tokens == before


def test_a_foreign_name_that_leads_to_the_server_is_refused(tab, url, speculating):
    """After DNS rebinding, the browser takes the server for the foreign page's own."""
    engine = speculating.loop.engine
    before = engine.prompt_tokens
    answer = tab.goto(url.replace("127.0.0.1", "foreign.test"))
    assert (answer.status, "--allowed-origins" in answer.text()) == (403, True)
    statuses = """(body) => Promise.all([
      fetch("/v1/completions", { method: "POST", body }),
      fetch("/v1/completions", { method: "POST", body, headers }),
      ...["/slots", "/metrics", "/page/state"].map((path) => fetch(path, { headers })),
    ].map(async (answer) => (await answer).status))"""
    tab.evaluate("window.headers = { 'x-outrider-page': '1', 'x-forwarded-for': '127.0.0.1' }")
    assert tab.evaluate(statuses, BODY) == [403] * 5
    assert engine.prompt_tokens == before


def test_a_configured_origin_may_call_and_read(tab, visit, speculating, site_port):
    origin = f"http://app.test:{site_port}"
    as_json = """([url, body]) =>
      fetch(url, { method: "POST", body, headers: { "content-type": "application/json" } })
        .then((answer) => answer.json())"""
    with listening(speculating, allowed_origins=[origin]) as server:
        url = f"{server.url}/v1/completions"
        for way in UNASKED:  # which shows that only their origin was wrong above
            tab.goto(origin)
            assert status_of_unasked_post(tab, way, url) == 200, way
        tab.goto(origin)
        assert tab.evaluate(as_json, [url, BODY])["usage"]["completion_tokens"] == 1
        assert_it_chats(visit(server.url))
        assert_it_chats(visit(server.url.replace("127.0.0.1", "app.test")))


def test_our_page_works_as_localhost(visit, url):
    assert_it_chats(visit(url.replace("127.0.0.1", "localhost")))


@pytest.mark.parametrize("keeps_host", [False, True])
def test_a_proxy_serves_our_page_and_no_foreign_one(tab, visit, url, site_port, keeps_host):
    with hosting(proxy_to(url, keeps_host)) as port:
        proxied = f"http://llm.test:{port}/llm/"
        assert_it_chats(visit(proxied))
        tab.goto(f"http://foreign.test:{site_port}/")
        assert status_of_unasked_post(tab, "form", f"{proxied}v1/completions") == 403
