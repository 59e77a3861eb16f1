import asyncio
import base64
import json

import numpy as np
import pytest

from outrider.api.errors import RequestError
from outrider.server.dialects.body import check_fields, parse_body
from outrider.server.dialects.pooling import MAX_INPUTS, POOLING_ROUTES
from tests.pooling.samples import QUERY, TEXTS, ids, reranked, unit, vectors
from tests.support.encoders import serving

TOO_LONG = "the " * 500


@pytest.fixture(scope="module")
def services(embedder, reranker):
    with serving(embedder) as first, serving(reranker) as second:
        yield {"embed": first, "rerank": second}


@pytest.fixture
def post(services):
    def answer(route, **fields):
        body = parse_body(json.dumps(fields).encode(), POOLING_ROUTES[route])
        check_fields(body)
        return json.loads(asyncio.run(body.reply(services[body.task])))

    return answer


def test_openai_embeddings(post, services):
    expected, tokens = vectors(services["embed"]), ids(services["embed"])

    def data(**fields):
        return [each["embedding"] for each in post("/v1/embeddings", **fields)["data"]]

    reply = post("/v1/embeddings", model="m", input=TEXTS, user="u")
    assert [each["index"] for each in reply["data"]] == [*range(len(TEXTS))]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("m", sum(map(len, tokens)))
    assert data(input=TEXTS) == data(input=tokens) == expected.tolist()
    assert data(input=TEXTS[1]) == data(input=tokens[1]) == expected[1:2].tolist()
    [packed] = data(input=TEXTS[0], encoding_format="base64")
    assert base64.b64decode(packed) == expected[0].tobytes()
    np.testing.assert_allclose(data(input=TEXTS, dimensions=9), unit(expected[:, :9]), atol=1e-6)
    assert (
        post("/v1/embeddings", input=TOO_LONG, truncate_prompt_tokens=7)["usage"]["prompt_tokens"]
        == 7
    )


def test_llama_cpp_embeddings(post, services):
    [raw] = vectors(services["embed"], ["the"], norm=-1)
    lengths = {None: np.linalg.norm(raw), -1: 1, 0: abs(raw).max() / 32760, 1: abs(raw).sum()}
    for norm, length in lengths.items():
        [reply] = post("/embedding", content="the", embd_normalize=norm)
        np.testing.assert_allclose(reply["embedding"], [raw / length], rtol=1e-5)
    assert [each["index"] for each in post("/embeddings", input=["a", "b"])] == [0, 1]


def test_ollama_embeddings(post, services):
    service = services["embed"]
    reply = post("/api/embed", input=["the", TOO_LONG], keep_alive="5m", options={"num_ctx": 9})
    assert reply["embeddings"] == vectors(service, ["the", TOO_LONG], truncate=-1).tolist()
    assert reply["prompt_eval_count"] == 3 + service.context
    assert post("/api/embed", input="")["embeddings"] == []
    raw = vectors(service, ["the"], norm=-1)[0].tolist()
    assert post("/api/embeddings", prompt="the") == {"embedding": raw}
    assert post("/api/embeddings") == {"embedding": []}


def test_reranking(post, services):
    scores = reranked(services["rerank"]).values.ravel()
    order = np.argsort(-scores).tolist()
    assert order != sorted(order)
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    assert post("/v1/rerank", query=QUERY, documents=documents, top_n=2)["results"] == [
        {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}}
        for i in order[:2]
    ]
    assert post("/rerank", query=QUERY, texts=TEXTS, return_text=True) == [
        {"index": i, "score": scores[i], "text": TEXTS[i]} for i in order
    ]
    [best, *_] = post("/rerank", query=QUERY, texts=TEXTS, raw_scores=True)
    assert 1 / (1 + np.exp(-best["score"])) == pytest.approx(scores.max())
    cut = post("/v2/rerank", query="the", documents=[TOO_LONG], max_tokens_per_doc=6)
    assert cut["usage"]["total_tokens"] == 10
    assert post("/v1/rerank", query=QUERY, documents=[])["results"] == []


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("/v1/embeddings", {}, "input: Field required"),
        ("/v1/embeddings", {"input": []}, "must hold text"),
        ("/v1/embeddings", {"input": [[5], []]}, r"input\[1\] is empty"),
        ("/v1/embeddings", {"input": [5, -1]}, "outside this model's vocabulary"),
        ("/v1/embeddings", {"input": [[10**30]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [True]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * (MAX_INPUTS + 1)}, "over the limit of 8,192"),
        ("/v1/embeddings", {"input": TOO_LONG}, "too long"),
        ("/v1/embeddings", {"input": "a", "dimensions": 79}, "from 1 to 78"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 78"),
        ("/v1/embeddings", {"input": "a", "dimension": 5}, "use dimensions"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 403}, "from 1 to 402"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "not supported"),
        ("/embedding", {}, "content must hold"),
        ("/embedding", {"content": "a", "embd_normalize": -2}, "embd_normalize"),
        ("/api/embed", {"input": TOO_LONG, "truncate": False}, "too long"),
        ("/api/embeddings", {"prompt": TOO_LONG}, "too long"),
        ("/v1/rerank", {"query": "a"}, "documents: Field required"),
        ("/v1/rerank", {"query": "a", "documents": [TOO_LONG]}, r"documents\[0\] is too long"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "no instruction"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_k": 1}, "use top_n"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(post, route, fields, words):
    with pytest.raises(RequestError, match=words):
        post(route, **fields)


def test_a_request_has_a_limit_on_its_tokens_and_must_suit_the_model(services):
    with pytest.raises(RequestError, match="limit of 10 tokens in all"):
        reranked(services["rerank"], most_tokens=10)
    with pytest.raises(RequestError, match="can rerank, but cannot embed"):
        vectors(services["rerank"])
