"""The routes that embed and rerank, in the shapes of OpenAI, llama.cpp, Jina, TEI and Ollama."""

import base64
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
from pydantic import Field, StrictInt, TypeAdapter

from outrider.api.errors import RequestError
from outrider.frontend.pooling import EmbedRequest, RerankRequest, Text
from outrider.models.pooling.task import PoolingTask
from outrider.server.dialects.base import Json, RequestBody, first_given, new_id
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.foreign_fields import Foreign
from outrider.service.pooling import PoolingResult, PoolingService

MAX_INPUTS = 8192
# A reply of this many numbers is 90 MB of JSON.
MAX_NUMBERS = MAX_TOKENS = 1 << 22
_VECTOR = TypeAdapter(list[float])

Inputs = str | ListOf[str] | ListOf[StrictInt] | ListOf[ListOf[StrictInt]]


class PoolingBody(RequestBody, ABC):
    """The body of a request to an embedder or a reranker. A null field means the default."""

    task: ClassVar[PoolingTask]
    foreign_fields: ClassVar[tuple[Foreign, ...]] = (
        Foreign("truncation", "truncate"),
        Foreign("truncation_side truncation_direction", neutral=("right", "Right")),
    )

    user: Any = None
    truncate: bool | None = None
    truncate_prompt_tokens: StrictInt | None = None

    @abstractmethod
    async def reply(self, service: PoolingService) -> bytes:
        """Run the request, and return its reply as JSON."""

    def _truncation(self, usual: bool = False) -> int | None:
        to_the_limit = -1 if first_given(self.truncate, usual) else None
        return cast(int | None, first_given(self.truncate_prompt_tokens, to_the_limit))

    def _model_name(self, service: PoolingService) -> str:
        return self.model or service.config.name


class _EmbedBody(PoolingBody, ABC):
    task = "embed"
    foreign_fields = (
        *PoolingBody.foreign_fields,
        Foreign("output_dimension output_dimensionality truncate_dim", "dimensions"),
        Foreign("task task_type", "input_type"),
        Foreign("normalized use_activation", "normalize"),
        Foreign("embed_dtype output_dtype embedding_type", neutral=("float32", "float")),
        Foreign("endianness", neutral=("native", "little")),
        Foreign("messages instruction late_chunking", neutral=(False,)),
    )

    dimensions: StrictInt | None = None
    normalize: bool | None = None
    embd_normalize: StrictInt | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    add_special_tokens: bool | None = None

    async def _embed(
        self,
        service: PoolingService,
        texts: Sequence[Text],
        write: Callable[[PoolingResult], Json | list[Json]],
        *,
        param: str = "input",
        normalizes: bool | None = None,
        truncates: bool = False,
    ) -> bytes:
        """Embed the texts and `write` the reply. `normalizes` and `truncates` are the defaults."""
        width = min(max(self.dimensions or service.dimensions, 1), service.dimensions)
        _require_few(len(texts), min(MAX_INPUTS, MAX_NUMBERS // width), param)
        norm = {None: None, True: 2, False: -1}[first_given(self.normalize, normalizes)]
        request = EmbedRequest(
            texts=texts,
            dimensions=self.dimensions,
            norm=first_given(self.embd_normalize, norm),
            prompt_name=self.prompt_name,
            input_type=self.input_type,
            add_special_tokens=self.add_special_tokens is not False,
            truncate=self._truncation(truncates),
            most_tokens=MAX_TOKENS,
            param=param,
        )
        return await service.arun(request, lambda result: _encoded(write(result)))


class EmbeddingsBody(_EmbedBody):
    """Embed one text or several, as OpenAI's API does."""

    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None

    async def reply(self, service: PoolingService) -> bytes:
        def write(result: PoolingResult) -> Json:
            vectors: list[Any] = [
                base64.b64encode(row.astype("<f4").tobytes()).decode()
                if self.encoding_format == "base64"
                else row
                for row in result.values
            ]
            data = [
                {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
            ]
            model = self._model_name(service)
            return {"object": "list", "model": model, "data": data, "usage": _usage(result)}

        return await self._embed(service, _texts(self.input, "input"), write)


class LlamaCppEmbeddingsBody(_EmbedBody):
    """Embed one text or several, as llama.cpp does: each vector is a matrix of one row."""

    content: Inputs | None = None
    input: Inputs | None = None

    async def reply(self, service: PoolingService) -> bytes:
        def write(result: PoolingResult) -> list[Json]:
            return [{"index": i, "embedding": [v]} for i, v in enumerate(result.values)]

        param = "content" if self.input is None else "input"
        texts = _texts(first_given(self.input, self.content), param)
        return await self._embed(service, texts, write, param=param)


class OllamaEmbedBody(_EmbedBody):
    """Embed texts as Ollama does: truncated and normalized, unless the request says otherwise."""

    input: str | ListOf[str] | None = None
    keep_alive: Any = None
    options: Json | None = None

    async def reply(self, service: PoolingService) -> bytes:
        started = time.monotonic_ns()

        def write(result: PoolingResult) -> Json:
            return {
                "model": self._model_name(service),
                "embeddings": [*result.values],
                "total_duration": time.monotonic_ns() - started,
                "load_duration": 0,
                "prompt_eval_count": result.tokens,
            }

        texts = _texts(self.input, "input") if self.input else []  # With none, it only loads.
        normalizes = service.config.normalize_embeddings is not False
        return await self._embed(service, texts, write, normalizes=normalizes, truncates=True)


class OllamaEmbeddingsBody(_EmbedBody):
    """Embed one text as Ollama's older route does, which leaves the vector's length alone."""

    prompt: str | None = None
    keep_alive: Any = None
    options: Json | None = None

    async def reply(self, service: PoolingService) -> bytes:
        return await self._embed(
            service,
            [self.prompt] if self.prompt else [],
            lambda result: {"embedding": result.values.ravel()},
            param="prompt",
            normalizes=bool(service.config.normalize_embeddings),
        )


class Document(RequestModel):
    text: str


class RerankBody(PoolingBody):
    """Rank `documents` for a query as Jina and Cohere do, or `texts` as TEI does."""

    task = "rerank"
    foreign_fields = (
        *PoolingBody.foreign_fields,
        Foreign("top_k", "top_n"),
        Foreign("instruct", "instruction"),
        Foreign("rank_fields", neutral=(["text"],)),
        Foreign("max_chunks_per_doc", neutral=(1,)),
    )

    query: str
    documents: ListOf[str | Document] | None = None
    texts: ListOf[str] | None = None
    top_n: StrictInt | None = Field(None, ge=0)
    return_documents: bool | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    use_activation: bool | None = None
    instruction: str | None = None
    max_tokens_per_doc: StrictInt | None = None

    async def reply(self, service: PoolingService) -> bytes:
        param = "documents" if self.texts is None else "texts"
        given = first_given(self.texts, self.documents)
        if given is None:
            raise RequestError("documents: Field required", "documents")
        _require_few(len(given), MAX_INPUTS, param)
        texts = [each if isinstance(each, str) else each.text for each in given]
        not_raw = None if self.raw_scores is None else not self.raw_scores
        request = RerankRequest(
            pairs=[(self.query, text) for text in texts],
            sigmoid=first_given(not_raw, self.use_activation),
            instruction=self.instruction,
            document_tokens=self.max_tokens_per_doc,
            truncate=self._truncation(usual=self.max_tokens_per_doc is not None),
            most_tokens=MAX_TOKENS,
            param=param,
        )
        model = self._model_name(service)
        return await service.arun(
            request, lambda scored: _encoded(self._ranked(scored, texts, model))
        )

    def _ranked(self, result: PoolingResult, texts: list[str], model: str) -> Json | list[Json]:
        scores = result.values.ravel().tolist()
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: self.top_n or None]
        if self.texts is not None:
            return [
                {"index": i, "score": scores[i]} | ({"text": texts[i]} if self.return_text else {})
                for i in best
            ]
        ranked: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        if self.return_documents is not False:
            ranked = [each | {"document": {"text": texts[each["index"]]}} for each in ranked]
        head = {"id": new_id("rerank-"), "object": "list", "model": model}
        return head | {"results": ranked, "usage": _usage(result)}


POOLING_ROUTES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(("/embedding", "/embeddings"), LlamaCppEmbeddingsBody),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    **dict.fromkeys(("/v1/reranking", "/reranking"), RerankBody),
    "/api/embed": OllamaEmbedBody,
    "/api/embeddings": OllamaEmbeddingsBody,
}


def _texts(given: Inputs | None, param: str) -> Sequence[Text]:
    if isinstance(given, str):
        return [given]
    if not given:
        raise RequestError(f"{param} must hold text or token ids, or a list of those", param)
    return cast(Sequence[Text], [given] if isinstance(given[0], int) else given)


def _require_few(count: int, most: int, param: str) -> None:
    if count > most:
        message = f"{param} has {count:,} entries, over the limit of {most:,}; send them in parts"
        raise RequestError(message, param)


def _encoded(value: object) -> bytes:
    """Write JSON a vector at a time, since one call for a large reply would hold the GIL."""
    if isinstance(value, np.ndarray):
        return _VECTOR.dump_json(value.tolist())
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(_encoded, value))
    if isinstance(value, dict):
        return b"{%b}" % b",".join(b"%b:%b" % (_encoded(k), _encoded(v)) for k, v in value.items())
    return json.dumps(value).encode()


def _usage(result: PoolingResult) -> Json:
    return {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
