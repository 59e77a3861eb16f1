"""Keys, CORS, TLS, request ids, logs, metrics and draining."""

import datetime
import ipaddress
import json
import os
import signal
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families

from outrider.server.http.app import POST_ROUTES
from tests.support.checkpoints import edit_json
from tests.support.running import (
    FREE_ROWS,
    client_of,
    listening,
    random_tokens,
    run_cli,
    server_process,
    wait_until,
)

BODY = {"prompt": "the secret river", "max_tokens": 40, "seed": 1, "ignore_eos": True}


def test_a_key_guards_every_route_but_the_probes(service):
    with (
        listening(service, api_keys=["one", "two"]) as server,
        httpx.Client(base_url=server.url) as http,
    ):
        for wrong in (
            {},
            {"authorization": "Bearer on"},
            {"authorization": "one"},
            {"x-api-key": ""},
        ):
            statuses = {
                http.post(path, json=BODY, headers=wrong).status_code for path in POST_ROUTES
            }
            statuses |= {
                http.get(p, headers=wrong).status_code for p in ("/v1/models", "/props", "/slots")
            }
            assert statuses == {401}
        for right in ({"authorization": "bearer one"}, {"x-api-key": "two"}):
            assert http.post("/v1/completions", json=BODY, headers=right).status_code == 200
        assert {http.get(path).status_code for path in ("/health", "/metrics")} == {200}


def test_keys_share_neither_the_prefix_cache_nor_earlier_replies(target):
    body = BODY | {"prompt": random_tokens(50), "temperature": 1.5, "max_tokens": 80}
    with (
        client_of(target, controls=FREE_ROWS) as http,
        listening(http.service, api_keys=["one", "two"]) as server,
    ):

        def warmth(key, salt=None):
            reply = http.post(
                f"{server.url}/v1/completions",
                json=body | {"cache_salt": salt},
                headers={"x-api-key": key},
            ).json()
            return reply["timings"]["cache_n"] > 0, reply["timings"]["draft_n_accepted"] > 40

        assert {warmth("one"), warmth("two"), warmth("one", "s"), warmth("two", "s")} == {
            (False, False)
        }
        assert warmth("one") == warmth("two", "s") == (True, True)


def test_pages_may_call_only_from_the_allowed_origins(service, http):
    def preflight(url, origin):
        asked = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        response = http.options(f"{url}/v1/messages", headers=asked | {"origin": origin})
        return response.headers.get("access-control-allow-origin")

    assert preflight("", "https://a.example") is None
    with listening(service, allowed_origins=["https://a.example/"], api_keys=["k"]) as server:
        assert preflight(server.url, "https://a.example") == "https://a.example"
        assert preflight(server.url, "https://b.example") is None
        refusal = http.get(f"{server.url}/props", headers={"origin": "https://a.example"})
        assert (refusal.status_code, "access-control-allow-origin" in refusal.headers) == (
            401,
            True,
        )


def test_a_request_keeps_its_own_id_if_that_is_harmless(http):
    ids = [
        http.get("/gone", headers={"x-request-id": given}).headers["x-request-id"]
        for given in ("a-1", "a b", "")
    ]
    assert ids[0] == "a-1"
    assert ids[1] != ids[2]
    assert ids[1].isalnum()


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (path := tmp_path / "server.pem").write_bytes(signed.public_bytes(pem) + private)
    return path


def test_tls(service, certificate):
    with listening(service, ssl_certfile=str(certificate)) as server:
        assert server.url.startswith("https://")
        trust = ssl.create_default_context(cafile=certificate)
        assert (
            httpx.post(f"{server.url}/v1/completions", json=BODY, verify=trust).status_code == 200
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "not empty"),
        (["--ssl-certfile", "gone.pem"], "cannot read gone.pem"),
        (["--ssl-certfile", __file__], "needs a PEM certificate"),
        (["--allowed-origins", '["*"]', "--allow-credentials"], "name each origin"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_opened(flags, message):
    result = run_cli("serve", "./gone.gguf", "--port", 0, *flags)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize("flag", ["--log-requests", "--log-prompts"])
def test_json_logs_hold_prompts_only_on_request(target, flag, monkeypatch):
    monkeypatch.setitem(os.environ, "OUTRIDER_API_KEY", "hidden-key")
    with server_process(target, "--log-format", "json", flag) as server:
        headers = {"x-request-id": "ours", "x-api-key": "hidden-key"}
        httpx.post(f"{server.url}/v1/completions", json=BODY, headers=headers)
        httpx.post(
            f"{server.url}/v1/completions", json=BODY | {"top_p": BODY["prompt"]}, headers=headers
        )
        httpx.get(f"{server.url}/a%0Aforged")
        server.process.terminate()
        log = server.banner + server.process.stderr.read()
    requests = [record for record in map(json.loads, log.splitlines()) if "status" in record]
    assert [record["status"] for record in requests] == [200, 400, 401]
    assert (requests[0]["request_id"], requests[0]["completion_tokens"]) == ("ours", 40)
    assert "\n" not in requests[2]["message"]
    assert ("secret" in log, "hidden-key" in log) == (flag == "--log-prompts", False)


def test_sigterm_lets_replies_finish_and_turns_new_ones_away(own_copy):
    edit_json(own_copy / "config.json", max_position_embeddings=500_000)
    body = BODY | {"max_tokens": 1000, "stream": True, "speculation": "off"}
    with (
        server_process(own_copy, "--shutdown-timeout", 600) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
        http.stream("POST", "/v1/completions", json=body | {"max_tokens": -1}) as endless,
        http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: http.get("/health").status_code == 503)
        assert http.post("/v1/completions", json=BODY).status_code == 503
        *_, last, _ = filter(None, reply.iter_lines())
        assert json.loads(last.removeprefix("data: "))["timings"]["predicted_n"] == 1000
        endless.close()
        assert server.process.wait(timeout=60) == 128 + signal.SIGTERM


def test_metrics_add_up_to_what_the_replies_report(target, draft):
    with client_of(target, draft=str(draft), controls=FREE_ROWS) as http:
        replies = [http.post("/v1/completions", json=BODY | {"n": n}).json() for n in (1, 3)]
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        chosen = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert chosen, name
        return sum(chosen)

    def reported(section, key):
        return sum(reply[section][key] for reply in replies)

    spec = "vllm:spec_decode_num_"
    accepted = reported("timings", "draft_n_accepted")
    assert total(f"{spec}accepted_tokens_total") == accepted > 0
    assert total(f"{spec}accepted_tokens_per_pos_total") == accepted
    assert total("outrider_drafter_accepted_tokens_total") == accepted
    assert total(f"{spec}draft_tokens_total") == reported("timings", "draft_n")
    assert total(f"{spec}drafts_total") == total(
        f"{spec}verified_tokens_per_pos_total", position="0"
    )
    assert (
        total("vllm:generation_tokens_total") == total("vllm:request_generation_tokens_sum") == 160
    )
    assert total("vllm:prompt_tokens_total") == reported("usage", "prompt_tokens")
    assert total("vllm:prefix_cache_hits_total") == reported("timings", "cache_n") > 0
    assert total("vllm:request_success_total", finished_reason="length") == 4
    assert total("vllm:time_to_first_token_seconds_count") == 4
    assert total("vllm:kv_cache_usage_perc") == total("vllm:num_requests_running") == 0
    ours = [sample for sample in samples if sample.name.startswith("vllm:")]
    assert {(s.labels["model_name"], s.labels["engine"]) for s in ours} == {(str(target), "0")}
