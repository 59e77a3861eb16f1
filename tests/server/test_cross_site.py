"""No web page may call a server that has no key, and everyone else still can."""

import httpx
import pytest
from starlette.datastructures import Headers

from outrider.server.http.cross_site import CrossSiteGuard
from tests.support.running import listening

BODY = '{"prompt": "the", "max_tokens": 1}'


def status(url, headers):
    port = httpx.URL(url).port
    headers = {name: value.format(port=port) for name, value in headers.items()}
    headers["content-type"] = "text/plain"
    return httpx.post(f"{url}/v1/completions", content=BODY, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"origin": "https://evil.example", "x-forwarded-host": "evil.example"},
        {"host": "evil.example"},
        {"host": "localhost.evil.example:{port}"},
        {"host": "127.0.0.1.evil.example:{port}"},
        {"host": "evil.example.:{port}"},
        {"host": "evil.example:{port}", "origin": "http://evil.example:{port}"},
        {"host": "evil.example:{port}", "x-forwarded-for": "10.0.0.1", "x-outrider-page": "1"},
    ],
    ids=str,
)
def test_foreign_pages_and_names_are_refused(url, headers):
    assert status(url, headers) == 403


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "LOCALHOST:{port}", "origin": "http://localhost:{port}"},
        {"host": "[::1]:{port}"},
        {"host": "host.docker.internal:{port}"},
        {"host": "upstream"},
        {"host": "llm.example.com", "x-forwarded-for": "10.0.0.1"},
        {"host": "llm.example.com", "origin": "https://llm.example.com", "forwarded": "for=a"},
        {"origin": "https://llm.example.com", "sec-fetch-site": "same-origin"},
        {"origin": "http://llm.example.com", "x-outrider-page": "1"},
        {"origin": "vscode-file://vscode-app"},
    ],
    ids=str,
)
def test_programs_containers_proxies_and_the_page_are_answered(url, headers):
    assert status(url, headers) == 200


def test_a_foreign_name_cannot_read_either(url):
    for path in ("/metrics", "/slots", "/"):
        response = httpx.get(url + path, headers={"host": "evil.example"})
        assert (response.status_code, "--allowed-origins" in response.text) == (403, True)


def test_any_origin_may_fetch_the_pages_files_and_no_more(url):
    origin = {"origin": "http://llm.example.com"}
    for path, expected in {"/page/main.js": 200, "/page/state": 403, "/metrics": 403}.items():
        assert httpx.get(url + path, headers=origin).status_code == expected


def test_a_configured_origin_and_its_name_are_answered(service):
    with listening(service, allowed_origins=["https://a.example/"]) as server:
        assert status(server.url, {"origin": "https://a.example"}) == 200
        assert status(server.url, {"host": "a.example:{port}"}) == 200
        assert status(server.url, {"origin": "https://a.example.evil.example"}) == 403
    with listening(service, allowed_origins=["*"]) as server:
        assert status(server.url, {"origin": "https://b.example", "host": "c.example"}) == 200


def test_a_key_is_proof_enough(service):
    with listening(service, api_keys=["k"]) as server:
        foreign = {"origin": "https://b.example", "host": "c.example"}
        assert [status(server.url, foreign | {"x-api-key": key}) for key in "kx"] == [200, 401]


def test_beyond_loopback_any_name_is_answered_but_no_foreign_page():
    guard = CrossSiteGuard(allowed_origins=(), loopback=None)
    assert guard.refusal(Headers({"host": "llm.example.com:8000"})) is None
    assert "may not call" in guard.refusal(Headers({"origin": "https://evil.example"}))
