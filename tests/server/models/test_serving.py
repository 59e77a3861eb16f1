"""Several real models behind one server."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import httpx
import ollama
import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.api.config import Config
from outrider.api.errors import ConfigError, ModelError
from outrider.engine.engine import Engine
from outrider.loading.share import plan_within
from outrider.server.dialects.model_names import matching_name
from outrider.server.models import catalogue, pool
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.offer import Offer
from outrider.weights.ollama.store import ollama_models
from tests.support.checkpoints import write_folder
from tests.support.encoders import write_encoder
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import write_ollama_model
from tests.support.pools import loaded_names, offer, pool_client
from tests.support.running import client_of, server_process, wait_until

ASK = {"prompt": "the herd", "max_tokens": 24, "seed": 3, "ignore_eos": True, "logprobs": 1}


def ask(http, model, **fields):
    response = http.post("/v1/completions", json=ASK | {"model": model} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def samples(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {s.labels["model_name"]: s.value for f in families for s in f.samples if s.name == name}


@pytest.fixture(scope="module")
def alone(target, draft):
    replies = {}
    for name, path in (("a", target), ("b", draft)):
        with client_of(path, speculation="off", threads=1) as http:
            replies[name] = ask(http, None)["choices"]
    assert replies["a"] != replies["b"]
    return replies


@pytest.fixture(scope="module")
def both(target, draft):
    with pool_client(offer("a", target), offer("b", draft), offer("gone", "/no/such")) as http:
        yield http


def test_the_name_chooses_and_nothing_loads_before_its_first_use(target, draft, alone):
    with pool_client(offer("a", target), offer("b", draft), max_loaded_models=1) as http:
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"] > 0) for card in cards] == [("a", 1), ("b", 1)]
        for route in ("/health", "/metrics", "/slots?model=b", "/page/state?model=b", "/api/tags"):
            assert http.get(route).status_code == 200
        assert http.post("/api/show", json={"model": "b"}).status_code == 200
        assert loaded_names(http) == set()

        ask(http, "a")
        runner = weakref.ref(http.pool.loaded()[0].served.service.model.runner)
        for name in "bab":
            reply = ask(http, name)
            assert (reply["model"], reply["choices"]) == (name, alone[name])
            assert loaded_names(http) == {name}
            assert runner() is None
        assert samples(http, "vllm:generation_tokens_total") == {"a": 48, "b": 48}
        assert samples(http, "llamacpp:tokens_predicted_total") == {"a": 48, "b": 48}
        assert samples(http, "outrider_model_loads_total") == {"a": 2, "b": 2}
        assert samples(http, "outrider_model_loaded") == {"a": 0, "b": 1}


def test_models_share_threads_and_never_step_at_once(both, alone, monkeypatch):
    ask(both, "a"), ask(both, "b")
    first, second = (slot.served.service.model.backend.pool for slot in both.pool.loaded())
    assert first.board is second.board
    events, step, pause = [], Engine.step, threading.Event()

    def logged(engine):
        events.append((id(engine), "in"))
        pause.wait(0.004)
        step(engine)
        events.append((id(engine), "out"))

    monkeypatch.setattr(Engine, "step", logged)
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda name: ask(both, name, max_tokens=99, speculation="off"), "ab")
        for name, reply in zip("ab", replies, strict=True):
            assert reply["choices"][0]["text"].startswith(alone[name][0]["text"][:-1])
    assert all(first[1] != second[1] for first, second in pairwise(events))
    assert sum(first[0] != second[0] for first, second in pairwise(events)) > 2


def test_a_request_cannot_name_a_path_or_a_download(both, target):
    for name in (str(target), "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt-4o", "../a/.."):
        response = both.post("/v1/completions", json=ASK | {"model": name})
        assert response.status_code == 404
        assert response.json()["error"]["message"].endswith("this server has a, b, gone")
    assert ask(both, None)["model"] == "a"


def test_a_model_that_cannot_load_fails_only_its_own_requests(both):
    response = both.post("/v1/completions", json=ASK | {"model": "gone"})
    assert response.status_code == 500
    assert "'gone' cannot be loaded: model '/no/such' not found" in response.text
    assert both.get("/health").status_code == 200
    ask(both, "b")
    with pytest.raises(ModelError, match="none of the models"), pool_client(offer("x", "/no/x")):
        pass


def test_a_model_refuses_another_task_without_loading(target, draft):
    with pool_client(offer("a", target), offer("b", draft)) as http:
        response = http.post("/v1/embeddings", json={"model": "a", "input": "the"})
        assert response.status_code == 400
        assert "'a' does not embed text" in response.text
        assert loaded_names(http) == set()


def test_keep_alive_loads_and_unloads(both):
    assert both.post("/api/generate", json={"model": "b"}).json()["done_reason"] == "load"
    assert "b" in loaded_names(both)
    stop = {"model": "b", "keep_alive": 0}
    assert both.post("/api/chat", json=stop).json()["done_reason"] == "unload"
    assert "b" not in loaded_names(both)
    body = {"prompt": "the", "options": {"num_predict": 2}, "keep_alive": "10ms"}
    assert '"done":true' in both.post("/api/generate", json=stop | body).text
    wait_until(lambda: "b" not in loaded_names(both))


def test_models_come_and_go_on_disk(target, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "RESCAN_SECONDS", 0)
    monkeypatch.setattr(pool, "RETRY_SECONDS", 0)
    found = []
    with pool_client(scan=lambda: [*found]) as http:
        assert http.post("/v1/completions", json=ASK | {"model": "new"}).status_code == 404
        found.append(offer("new", tmp_path / "new"))
        assert http.post("/v1/completions", json=ASK | {"model": "new"}).status_code == 500
        shutil.copytree(target, tmp_path / "new")
        assert ask(http, "new")["model"] == ask(http, None)["model"] == "new"
        found.append(offer("other", target))
        assert "must name a model" in http.post("/v1/completions", json=ASK).text
        del found[0]
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["other"]
        assert loaded_names(http) == set()
        assert http.post("/v1/completions", json=ASK | {"model": "new"}).status_code == 404


def test_a_replaced_model_is_loaded_anew(target, draft, tmp_path, alone):
    shutil.copytree(target, folder := tmp_path / "m")
    with pool_client(offer("m", folder), offer("b", draft)) as http:
        assert ask(http, "m")["choices"] == alone["a"]
        shutil.rmtree(folder)
        assert ask(http, "m")["choices"] == alone["a"]
        shutil.copytree(draft, folder)
        assert ask(http, "m")["choices"] == alone["b"]


def test_the_first_model_stays_the_default_through_a_failure(target, draft, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "RETRY_SECONDS", 0)
    shutil.copytree(target, folder := tmp_path / "m")
    with pool_client(offer("m", folder), offer("b", draft)) as http:
        folder.rename(tmp_path / "away")
        assert http.post("/v1/completions", json=ASK).status_code == 500
        (tmp_path / "away").rename(folder)
        assert ask(http, None)["model"] == "m"


def test_a_folder_that_goes_away_fails_no_other_model(target, monkeypatch):
    monkeypatch.setattr(catalogue, "RESCAN_SECONDS", 0)
    scan = mock.Mock(return_value=[])
    with pool_client(offer("a", target), scan=scan) as http:
        scan.side_effect = ConfigError("cannot list it")
        assert ask(http, "A")["model"] == "a"


def test_a_model_that_can_never_fit_is_refused(target, tmp_path):
    greedy = offer("e", write_encoder(tmp_path), memory_limit=10**10)
    with pool_client(offer("a", target), greedy) as http:
        response = http.post("/v1/embeddings", json={"model": "e", "input": "the"})
        assert "its memory-limit is 10.00 GB, but all models share 4.00 GB" in response.text


def test_the_command_serves_named_models_and_a_folder_of_them(target, draft, tmp_path, alone):
    shutil.copytree(draft, tmp_path / "b")
    with (
        server_process(target, "--models-dir", tmp_path, "--threads", 1) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert f"Models    {target} (generate" in server.banner
        assert ask(http, "b")["choices"] == alone["b"]
        assert ask(http, str(target))["choices"] == alone["a"]


def test_one_server_has_ollamas_models_an_embedder_and_a_reranker(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    write_gguf(file := tmp_path / "model.gguf", target)
    params = {"temperature": 0.5, "num_predict": 3, "stop": ["<end>"]}
    write_ollama_model(tmp_path / "store", "pirate:1b", file, system="Arr.", params=params)
    write_ollama_model(tmp_path / "store", "hollow", file, system="Gone.")
    next(f for f in (tmp_path / "store/blobs").iterdir() if f.read_bytes() == b"Gone.").unlink()
    found = [Offer(Config(model=each.name, threads=1)) for each in ollama_models()]
    for task in ("embed", "rerank"):
        found.append(offer(task, write_encoder(tmp_path / task, task=task)))
    with pool_client(scan=lambda: found) as http:
        client = ollama.Client(http.url)
        assert client.generate("pirate:1b", "the").eval_count <= 3
        shown = http.post("/api/show", json={"name": "pirate:1b"}).json()
        assert shown["system"] == "Arr."
        assert {'stop "<end>"', "num_predict 3"} <= set(shown["parameters"].splitlines())
        with pytest.raises(ollama.ResponseError, match="'hollow:latest' cannot be loaded"):
            client.chat("hollow", [{"role": "user", "content": "the"}])

        [vector] = client.embed("embed", "the herd").embeddings
        unnamed = http.post("/v1/embeddings", json={"input": "the herd"}).json()
        assert unnamed["data"][0]["embedding"] == vector
        ranked = http.post("/v1/rerank", json={"query": "the", "documents": ["herd", "river"]})
        assert len(ranked.json()["results"]) == 2
        assert loaded_names(http) == {"pirate:1b", "embed", "rerank"}
        weights = weakref.ref(http.pool.loaded()[1].served)
        assert client.embed("embed", "the herd", keep_alive=0).embeddings == [vector]
        wait_until(lambda: weights() is None)
        assert samples(http, "outrider_pooled_texts_total") == {"embed": 3, "rerank": 2}


def test_a_share_leaves_room_for_others_but_not_at_the_cost_of_the_context(tmp_path):
    config = Config(model=str(write_folder(tmp_path, max_position_embeddings=50_000)))
    whole, most = plan_within(config, 10**10, is_shared=False)
    plan, share = plan_within(config, 10**10, is_shared=True)
    assert plan.memory.context == whole.memory.context == 50_000
    assert share < most
    capped, _ = plan_within(replace(config, max_model_len=60_000), 10**10, is_shared=True)
    assert capped.memory.context == 50_000
    _, least = plan_within(config, int(0.95 * share), is_shared=True)
    assert least <= 0.9 * 0.95 * share
    with pytest.raises(ConfigError, match="not enough memory"):
        plan_within(config, 10**6, is_shared=True)


NAMES = ["llama3:latest", "llama3:70b", "org/Big-GGUF:Q4_0", "x/twin", "y/twin", "/m/Own.gguf"]


@pytest.mark.parametrize(
    ("requested", "meant"),
    [
        ("llama3", "llama3:latest"),
        ("ollama_chat/llama3:70b", "llama3:70b"),
        ("hf.co/org/big-gguf:q4_0", "org/Big-GGUF:Q4_0"),
        ("x/twin:latest", "x/twin"),
        ("own", "/m/Own.gguf"),
        ("Own.gguf", "/m/Own.gguf"),
        *((name, None) for name in ("twin", "llama3:8b", "org/Big-GGUF:Q8_0", "z/own", "gpt-4o")),
    ],
)
def test_a_name_means_one_model_or_none(requested, meant):
    assert matching_name(requested, NAMES) == meant


def test_two_models_cannot_have_one_name():
    with pytest.raises(ConfigError, match="two models are called 'a'"):
        Catalogue([offer("a", "x"), offer("a", "y")])
