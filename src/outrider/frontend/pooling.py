"""Requests to embed and to rerank: how each is tokenized, and what becomes of its results."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np

from outrider.api.errors import ContextLengthError, RequestError, check_count, refuse
from outrider.backends.pooling import PoolingInput
from outrider.models.pooling.encoder import Encoder
from outrider.models.pooling.model import QWEN3_QUESTION, PoolingModel
from outrider.models.pooling.task import PoolingTask
from outrider.text.tokenizer import Tokenizer

Text = str | Sequence[int]

# Tokenizing takes over a hundred times a text's memory, so it starts with only as much as is likely
# to pass the limit. The margin leaves room for the tokens of a word that this cuts in two.
_CHARACTERS_PER_TOKEN, _MARGIN_TOKENS, _MOST_GROWTH = 8, 128, 64
# Preparing any input takes as long as tokenizing this much text.
_BYTES_PER_INPUT = 64
# The names under which other APIs and models know the prompts of queries and documents.
_PROMPT_SYNONYMS = (
    ("query", "search_query"),
    ("document", "search_document", "passage", "corpus"),
)
# Qwen3-Reranker was trained on exactly these words.
_QWEN3_OPENING = (
    f"<|im_start|>system\n{QWEN3_QUESTION} based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN3_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """What all requests have.

    Attributes:
        truncate: Cut each input to this many tokens, or with -1 to the model's limit.
        most_tokens: The limit on the tokens of all inputs together.
        param: The name of the inputs, for errors.
    """

    truncate: int | None = None
    most_tokens: float = math.inf
    param: str = "input"


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(PoolingRequest):
    """Asks for a vector for each text. Token ids are taken as they are, with nothing added.

    Attributes:
        norm: As llama.cpp's `embd_normalize`: -1 is none, 0 the range of int16, and p the p-norm.
        prompt_name: One of the model's prompts, to put before each text.
        input_type: The same, but only if the model has a prompt for that use.
    """

    task: ClassVar[PoolingTask] = "embed"

    texts: Sequence[Text]
    dimensions: int | None = None
    norm: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    add_special_tokens: bool = True

    @property
    def size(self) -> int:
        return sum(_BYTES_PER_INPUT + len(text) for text in self.texts)


@dataclass(frozen=True, kw_only=True)
class RerankRequest(PoolingRequest):
    """Asks for a score for each pair of a query and a document.

    Attributes:
        sigmoid: Whether scores are probabilities or logits. By default, as the model states.
        instruction: What Qwen3-Reranker is told that relevance means.
        document_tokens: Cut each document to this many tokens first.
    """

    task: ClassVar[PoolingTask] = "rerank"

    pairs: Sequence[tuple[str, str]]
    sigmoid: bool | None = None
    instruction: str | None = None
    document_tokens: int | None = None

    @property
    def size(self) -> int:
        return sum(_BYTES_PER_INPUT + len(query) + len(document) for query, document in self.pairs)


class PoolingTokenizer:
    """Turns a request into a model's inputs. All that can be refused is refused here."""

    def __init__(self, model: PoolingModel, tokenizer: Tokenizer, context: int) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context

    def inputs(self, request: EmbedRequest | RerankRequest) -> list[PoolingInput]:
        limit, inputs, total = self._context, [], 0
        if request.truncate is not None and request.truncate != -1:
            check_count("truncate_prompt_tokens", request.truncate, 1, limit, RequestError)
            limit = request.truncate
        make = (
            self._pairs(request, limit)
            if isinstance(request, RerankRequest)
            else self._texts(request, limit)
        )
        for each in make:
            inputs.append(each)
            if (total := total + len(each.tokens)) > request.most_tokens:
                message = f"the request is over the limit of {request.most_tokens:,} tokens in all"
                raise RequestError(f"{message}; send it in parts", request.param)
        return inputs

    def _texts(self, request: EmbedRequest, limit: int) -> Iterator[PoolingInput]:
        prompt, frame = self._prompt(request), self._tokenizer.frame(pair=False)
        before, after = (frame.before, frame.after) if request.add_special_tokens else ([], [])
        skipped = 0
        if prompt and not self._model.settings.pools_prompt:
            skipped = len(before) + len(self._encode(prompt, request))
        for index, text in enumerate(request.texts):
            if isinstance(text, str):
                own = self._encode(prompt + text, request)
                room = self._room(len(before) + len(after), len(own), limit, request, index)
                yield self._input([*before, *own[:room], *after], request, index, skipped)
            elif not all(isinstance(t, Integral) and not isinstance(t, bool) for t in text):
                refuse(request.param, "text or token ids", text, RequestError)
            elif prompt and (request.prompt_name or request.input_type):
                raise RequestError("a prompt can be put only before text, not ids", request.param)
            else:
                room = self._room(0, len(text), limit, request, index)
                yield self._input(text[:room], request, index)

    def _pairs(self, request: RerankRequest, limit: int) -> Iterator[PoolingInput]:
        if request.document_tokens is not None:
            check_count("max_tokens_per_doc", request.document_tokens, 1, error=RequestError)
        if not isinstance(self._model.network, Encoder):
            yield from self._questions(request, limit)
            return
        if request.instruction:
            raise RequestError("this model takes no instruction", "instruction")
        before, between, after, second = self._tokenizer.frame(pair=True)
        queries: dict[str, list[int]] = {}
        for index, (text, document) in enumerate(request.pairs):
            if (query := queries.get(text)) is None:
                query = queries[text] = self._encode(text, request)
            own = self._encode(document, request)[: request.document_tokens]
            added = len(before) + len(between) + len(after)
            room = self._room(added, len(query) + len(own), limit, request, index)
            # As in transformers, the longer of the two is cut first.
            half = room // 2 if len(query) <= len(own) else room - room // 2
            kept = query[: max(half, room - len(own))]
            tokens = [*before, *kept, *between, *own[: room - len(kept)], *after]
            first_of_type_1 = None if second is None else second + len(kept)
            yield self._input(tokens, request, index)._replace(second=first_of_type_1)

    def _questions(self, request: RerankRequest, limit: int) -> Iterator[PoolingInput]:
        """Ask Qwen3-Reranker's question. No query or document can spell a control token."""
        # Each question repeats the query, and is tokenized whole even if it is then cut.
        size = request.size + len(request.pairs) * len(request.instruction or "")
        if size > (most := _CHARACTERS_PER_TOKEN * request.most_tokens):
            message = f"the request's questions are over the limit of {most:,} characters in all"
            raise RequestError(f"{message}; send it in parts", request.param)
        encode = self._tokenizer.encode
        before, after = encode(_QWEN3_OPENING, False), encode(_QWEN3_CLOSING, False)
        settings = self._model.settings
        usual = settings.prompts.get(settings.default_prompt or "") or _QWEN3_INSTRUCTION
        for index, (query, document) in enumerate(request.pairs):
            head = f"<Instruct>: {request.instruction or usual}\n<Query>: {query}\n<Document>:"
            own = self._encode(f"{head} {document}", request, parse_special=False)
            if request.document_tokens:
                own = own[: len(self._encode(head, request, False)) + request.document_tokens]
            room = self._room(len(before) + len(after), len(own), limit, request, index)
            yield self._input([*before, *own[:room], *after], request, index)

    def _prompt(self, request: EmbedRequest) -> str:
        settings, name = self._model.settings, request.prompt_name
        if name is not None and name not in settings.prompts:
            known = f"it has {', '.join(settings.prompts) or 'none'}"
            raise RequestError(
                f"this model has no prompt {reprlib.repr(name)}; {known}", "prompt_name"
            )
        use = request.input_type
        synonyms = next((names for names in _PROMPT_SYNONYMS if use in names), ())
        names = filter(None, (name, use, *synonyms, settings.default_prompt))
        return next((settings.prompts[each] for each in names if each in settings.prompts), "")

    def _encode(self, text: str, request: PoolingRequest, parse_special: bool = True) -> list[int]:
        """Encode a text, or enough of a long one to pass the model's limit."""
        enough = self._context + _MARGIN_TOKENS
        size = first = _CHARACTERS_PER_TOKEN * enough
        while size <= _MOST_GROWTH * first:
            part = text[:size].lower() if self._model.settings.lower_case else text[:size]
            tokens = self._tokenizer.encode(part, False, parse_special)
            if len(text) <= size or len(tokens) > enough:
                return tokens
            size *= 4
        limit = f"the limit of {_MOST_GROWTH * first:,} characters"
        raise RequestError(f"a text is over {limit}", request.param)

    def _room(self, added: int, own: int, limit: int, request: PoolingRequest, index: int) -> int:
        """Return how many of an input's `own` tokens may stay, beside those that are `added`."""
        if added + own <= limit:
            return limit - added
        if request.truncate is not None and self._model.settings.truncates_left:
            message = f"{request.param}[{index}] is over {limit} tokens, and this model cuts texts"
            raise RequestError(f"{message} on the left, which is not supported", request.param)
        if request.truncate is not None and added < limit:
            return limit - added
        if request.truncate is not None:
            raise RequestError(
                f"{limit} tokens leave no room for text beside the model's own {added}",
                "truncate_prompt_tokens",
            )
        at_least = "at least " * (own > self._context + _MARGIN_TOKENS)
        error = ContextLengthError(
            f"{request.param}[{index}] is too long: it has {at_least}{added + own} tokens, and "
            f"this model's maximum context length is {limit} tokens; shorten it, or ask for "
            "truncation with truncate_prompt_tokens: -1",
            request.param,
            code="context_length_exceeded",
        )
        error.tokens, error.context = added + own, limit
        raise error

    def _input(
        self, tokens: Sequence[int], request: PoolingRequest, index: int, skipped: int = 0
    ) -> PoolingInput:
        name, size = f"{request.param}[{index}]", self._model.network.vocab_size
        if not len(tokens):
            raise RequestError(f"{name} is empty", request.param)
        if min(tokens) < 0 or max(tokens) >= size:
            raise RequestError(
                f"{name} has a token id outside this model's vocabulary of {size:,}; if a client "
                "such as LangChain's OpenAIEmbeddings made the ids, have it send text, with "
                "check_embedding_ctx_length=False",
                request.param,
            )
        rest = range(min(skipped, len(tokens) - 1), len(tokens))
        pooled = {"mean": rest, "cls": rest[:1], "last": rest[-1:]}[self._model.pooling]
        return PoolingInput(np.array(tokens, np.int32), pooled)
