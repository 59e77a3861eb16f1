"""Choosing and scaling adapters over HTTP, on one server and through a cluster's ingress."""

import json

import pytest

from outrider import LoraAdapter, RequestError
from outrider.server.dialects.adapters import described_adapters, set_default_scales
from tests.cluster.rig import fleet_of
from tests.support.adapters import write_adapter
from tests.support.pools import loaded_names, offer, pool_client
from tests.support.running import client_of

ASK = {"prompt": "the herd", "max_tokens": 4, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    first, second = (write_adapter(tmp_path_factory.mktemp("a"), target, seed) for seed in (1, 2))
    return [LoraAdapter(first, scale=0.5), LoraAdapter(second, "sql")]


@pytest.fixture(scope="module")
def http(target, adapters):
    with client_of(target, adapters=adapters) as client:
        yield client


def scales(*each):
    return [{"id": id_, "scale": scale} for id_, scale in enumerate(each)]


def reply(http, **fields):
    [choice] = http.post("/v1/completions", json=ASK | fields).raise_for_status().json()["choices"]
    return tuple(choice["logprobs"]["token_logprobs"])


def test_the_lora_field_replaces_the_default_scales(http):
    usual = reply(http)
    assert reply(http, lora=[]) == reply(http, lora=scales(0.5)) == usual
    assert reply(http, lora=[{"id": 1, "scale": 1}]) == reply(http, lora=scales(0, 1))
    others = scales(0), scales(1), scales(0, 1), scales(0.5, 1)
    assert len({usual, *(reply(http, lora=each) for each in others)}) == 5


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (scales(0, 0, 1), "no adapter 2; the ids are 0 to 1"),
        ([{"id": -1, "scale": 1}], "no adapter -1"),
        (scales(1) * 2, "twice"),
        (scales(101), "from -100 to 100"),
        (scales("NaN"), "from -100 to 100"),
        ([{"path": "/a/folder", "scale": 1}], "id"),
        ("sql", "lora"),
    ],
)
def test_bad_scales_are_refused(http, lora, message):
    response = http.post("/v1/completions", json=ASK | {"lora": lora})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    with pytest.raises(RequestError, match=message):
        set_default_scales(http.service, json.dumps(lora).encode())


@pytest.mark.parametrize("body", [b"", b"[", b'[], "more": 1', b"\xff"])
def test_default_scales_must_be_json(http, body):
    assert http.post("/lora-adapters", content=body).status_code == 400


def test_a_name_means_that_adapter_alone(http):
    assert reply(http, model="sql") == reply(http, lora=scales(0, 1))
    assert http.post("/v1/completions", json=ASK | {"model": "sql"}).json()["model"] == "sql"
    assert http.post("/v1/completions", json=ASK | {"model": "sqll"}).status_code == 404
    both = ASK | {"model": "sql", "lora": scales(1)}
    assert "leave out lora" in http.post("/v1/completions", json=both).text


def test_default_scales_can_be_set(http, adapters):
    service, usual, second = http.service, reply(http), reply(http, lora=scales(0, 2))
    fingerprint, listed = service.fingerprint, described_adapters(service)
    assert listed[1] == {"id": 1, "path": adapters[1].path, "scale": 0, "name": "sql"}
    assert set_default_scales(service, b'[{"id": 1, "scale": 2}]') == {"success": True}
    assert [each["scale"] for each in described_adapters(service)] == [0, 2]
    assert (reply(http), service.fingerprint != fingerprint) == (second, True)
    set_default_scales(service, json.dumps(listed).encode())
    assert (reply(http), service.fingerprint) == (usual, fingerprint)


def test_replicas_apply_what_the_ingress_chose(http):
    with fleet_of([http.service]) as ingress:
        for lora in [], scales(0), scales(-1, 1):
            assert reply(ingress, lora=lora) == reply(http, lora=lora)


def test_adapters_and_their_default_scales_outlast_an_unloading(target, adapters):
    with pool_client(offer("base", target, adapters=adapters), offer("other", target)) as http:
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards][1] == ("sql", "base")
        named = reply(http, model="sql")
        http.post("/lora-adapters?model=base", json=scales(0, 1)).raise_for_status()
        http.post("/api/generate", json={"model": "base", "keep_alive": 0})
        assert loaded_names(http) == set()
        assert reply(http, model="base") == named != reply(http, model="other")
