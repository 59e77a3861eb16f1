"""Embedders and a reranker with their real weights. Run with -s to see the figures."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

from outrider import LLM

pytestmark = pytest.mark.real_model

PASSAGES = [*sorted(topics.values())[::3], "Wo ist der Bahnhof? 车站在哪里", " the  Herd\n"]
QUERY = "how do I catch an exception"


def oracle(kind, name, limit, *queries):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    for text in PASSAGES:
        inputs = tokenizer(*queries, text, truncation=True, max_length=limit, return_tensors="pt")
        with torch.no_grad():
            yield tuple(inputs.input_ids[0].tolist()), model(**inputs)[0][0].numpy()


def test_all_minilm_matches_transformers():
    with LLM(name := "sentence-transformers/all-MiniLM-L6-v2") as llm:
        results = llm.embed(PASSAGES, truncate_prompt_tokens=-1)
        assert llm.embed(PASSAGES[-1]) == results[-1:]
    tokens, states = zip(*oracle(transformers.AutoModel, name, 256), strict=True)
    assert tuple(each.prompt_token_ids for each in results) == tokens
    means = np.array([each.mean(axis=0) for each in states])
    products = (means * [each.outputs.embedding for each in results]).sum(axis=1)
    cosines = products / np.linalg.norm(means, axis=1)
    print(f"\n{name}: the lowest cosine is {cosines.min():.7f}")
    np.testing.assert_allclose(cosines, 1, atol=1e-5)


def test_ms_marco_ranks_as_transformers_does():
    with LLM(name := "cross-encoder/ms-marco-MiniLM-L6-v2") as llm:
        results = llm.score(QUERY, PASSAGES, truncate_prompt_tokens=-1)
    kind = transformers.AutoModelForSequenceClassification
    tokens, logits = zip(*oracle(kind, name, 512, QUERY), strict=True)
    assert tuple(each.prompt_token_ids for each in results) == tokens
    scores, expected = np.array([each.outputs.score for each in results]), np.ravel(logits)
    print(f"\n{name}: the largest difference in a score is {np.abs(scores - expected).max():.1e}")
    np.testing.assert_allclose(scores, expected, atol=0.005)
    np.testing.assert_array_equal(scores.argsort(), expected.argsort())
