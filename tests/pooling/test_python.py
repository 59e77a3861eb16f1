import asyncio

import numpy as np
import pytest

from outrider import LLM
from outrider.api.errors import RequestError
from tests.pooling.samples import QUERY, TEXTS, reranked, vectors
from tests.support.encoders import serving


def test_embed_takes_what_vllm_takes(embedder):
    with serving(embedder) as service, LLM(embedder, threads=1) as llm:
        results = llm.embed(TEXTS, use_tqdm=False)
        assert [each.outputs.embedding for each in results] == vectors(service).tolist()
        tokens = results[1].prompt_token_ids
        for one in TEXTS[1], tokens, np.array([tokens]), {"prompt_token_ids": tokens}:
            assert llm.embed(one) == results[1:2]
        assert asyncio.run(llm.aembed(TEXTS)) == results
        assert llm.embed([]) == []
        [short] = llm.embed("the", dimensions=5, normalize=False)
        assert short.embedding == vectors(service, ["the"], norm=-1)[0, :5].tolist()
        for wrong in None, [None], b"the", [[1.5]], [5, "the"]:
            with pytest.raises(RequestError, match="prompts must be"):
                llm.embed(wrong)
        with pytest.raises(TypeError, match="unknown option 'dimension'"):
            llm.embed("the", dimension=5)
        with pytest.raises(RequestError, match="cannot generate"):
            llm.generate("the")


def test_score_takes_one_query_or_one_for_each_document(reranker):
    with serving(reranker) as service, LLM(reranker, threads=1) as llm:
        results = llm.score(QUERY, TEXTS)
        assert [each.outputs.score for each in results] == reranked(service).values[:, 0].tolist()
        pairwise = asyncio.run(llm.ascore([QUERY, "the"], TEXTS[:2]))
        assert pairwise == [results[0], *llm.score("the", TEXTS[1])]
        with pytest.raises(RequestError, match="not 2 for 6"):
            llm.score([QUERY, QUERY], TEXTS)
