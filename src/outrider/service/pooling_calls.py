"""`LLM.embed` and `LLM.score`: their arguments as vLLM takes them, and results in its shape."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict, Unpack

from outrider.api.errors import RequestError, refuse
from outrider.api.results import Embedding, Score
from outrider.frontend.pooling import EmbedRequest, RerankRequest, Text
from outrider.service.pooling import PoolingResult, PoolingService

Texts = Text | Mapping[str, Any] | Sequence[Text | Mapping[str, Any]]


class ScoreOptions(TypedDict, total=False):
    truncate_prompt_tokens: int | None
    instruction: str | None
    use_tqdm: bool | None  # It is vLLM's, and has no effect.


class EmbedOptions(TypedDict, total=False):
    truncate_prompt_tokens: int | None
    dimensions: int | None
    normalize: bool | None
    prompt_name: str | None
    use_tqdm: bool | None


def embed(
    service: PoolingService, texts: Texts, **options: Unpack[EmbedOptions]
) -> list[Embedding]:
    return _embeddings(service.run(_embed_request(texts, options)))


async def aembed(
    service: PoolingService, texts: Texts, **options: Unpack[EmbedOptions]
) -> list[Embedding]:
    return await service.arun(_embed_request(texts, options), _embeddings)


def score(
    service: PoolingService,
    queries: str | Sequence[str],
    documents: str | Sequence[str],
    **options: Unpack[ScoreOptions],
) -> list[Score]:
    return _scores(service.run(_rerank_request(queries, documents, options)))


async def ascore(
    service: PoolingService,
    queries: str | Sequence[str],
    documents: str | Sequence[str],
    **options: Unpack[ScoreOptions],
) -> list[Score]:
    return await service.arun(_rerank_request(queries, documents, options), _scores)


def _embed_request(given: Texts, options: EmbedOptions) -> EmbedRequest:
    _require_known(options, EmbedOptions.__optional_keys__)
    texts = _listed(given, "prompts")
    if texts and isinstance(texts[0], Integral):
        texts = [texts]
    normalize = options.get("normalize")
    return EmbedRequest(
        texts=[*map(_text, texts)],
        truncate=options.get("truncate_prompt_tokens"),
        dimensions=options.get("dimensions"),
        norm=None if normalize is None else 2 if normalize else -1,
        prompt_name=options.get("prompt_name"),
        param="prompts",
    )


def _rerank_request(first: object, second: object, options: ScoreOptions) -> RerankRequest:
    _require_known(options, ScoreOptions.__optional_keys__)
    queries, documents = _listed(first, "queries"), _listed(second, "documents")
    for each in (*queries, *documents):
        if not isinstance(each, str):
            refuse("queries and documents", "text", each, RequestError)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"give one query or one for each document, not {len(queries)} for {len(documents)}"
        )
    return RerankRequest(
        pairs=[(queries[index % len(queries)], each) for index, each in enumerate(documents)],
        truncate=options.get("truncate_prompt_tokens"),
        instruction=options.get("instruction"),
        param="documents",
    )


def _require_known(options: Iterable[str], known: frozenset[str]) -> None:
    if unknown := sorted(set(options) - known):
        raise TypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(sorted(known))}")


def _listed(given: object, name: str) -> list[Any]:
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        refuse(name, "text or a list", given, RequestError)
    return [given] if isinstance(given, str | Mapping) else list(given)


def _text(given: object) -> Text:
    if isinstance(given, Mapping):
        given = given.get("prompt_token_ids", given.get("prompt"))
    return given if isinstance(given, str) else _listed(given, "prompts")


def _embeddings(result: PoolingResult) -> list[Embedding]:
    return [
        Embedding(embedding=vector.tolist(), prompt_token_ids=tuple(text.tokens.tolist()))
        for text, vector in zip(*result, strict=True)
    ]


def _scores(result: PoolingResult) -> list[Score]:
    return [
        Score(score=float(row[0]), prompt_token_ids=tuple(text.tokens.tolist()))
        for text, row in zip(*result, strict=True)
    ]
