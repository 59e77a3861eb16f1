"""Handles every POST to a model, from the first byte of its body to the last of its reply."""

import time
from dataclasses import dataclass, replace

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.api.errors import ContextLengthError
from outrider.frontend.frontend import Frontend
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import GenerationBody, QueryBody, RequestBody
from outrider.server.dialects.body import check_fields, parse_body
from outrider.server.dialects.ollama.request import OllamaBody
from outrider.server.dialects.pooling import PoolingBody
from outrider.server.dialects.privacy import isolated
from outrider.server.engines import EngineClient
from outrider.server.http.admission import AdmissionSlot
from outrider.server.http.auth import CONTEXT_KEY, RequestContext
from outrider.server.http.responder import Responder, framed, json_response, unless_disconnected
from outrider.server.http.state import AppState
from outrider.service.pooling import PoolingService
from outrider.system.json_limits import check_structure

# A parsed body takes this much more memory than its text for each value, up to a limit.
_BYTES_PER_VALUE, _MOST_GROWTH = 64, 32 << 20


@dataclass(frozen=True)
class PostHandler:
    """Answers one route as an ASGI app, so that a request keeps its slot while it streams."""

    state: AppState
    body_type: type[RequestBody]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, responder = self.state, Responder(scope, receive, send)
        capacity = state.require_open().max_running + state.settings.max_queued_requests
        with state.admission.slot(capacity) as slot:
            data = await state.uploads.receive(Request(scope, receive))
            slot.hold_body(len(data))
            call = _PostRequest(state, slot, responder, scope[CONTEXT_KEY])
            try:
                response = await unless_disconnected(receive, call.answer(data, self.body_type))
            except ClientDisconnect:
                if responder.begun:
                    return
                raise
        if response:
            await response(scope, receive, send)


@dataclass
class _PostRequest:
    """One request. `size` is the bytes of its body, with all that the body refers to."""

    state: AppState
    slot: AdmissionSlot
    responder: Responder
    context: RequestContext
    size: int = 0
    adapter: str | None = None
    load_seconds: float = 0.0

    async def answer(self, data: bytes, body_type: type[RequestBody]) -> Response | None:
        """Return the answer to a query, or generate a reply and send it."""
        models = self.state.models
        body, values = await models.executor.run(len(data), self._parse, data, body_type)
        self.slot.hold_body(self.size + min(_BYTES_PER_VALUE * values, _MOST_GROWTH))
        keep_alive, started = body.keep_alive_seconds, time.perf_counter()
        if isinstance(body, OllamaBody) and body.is_empty:
            return await self._load_or_unload(body)
        task = body.task if isinstance(body, PoolingBody) else "generate"
        choice = await models.choose(body.model, task)
        self.adapter, self.context.log_fields["model"] = choice.adapter, choice.name
        async with models.lease(choice.slot, keep_alive) as served:
            self.load_seconds = time.perf_counter() - started
            if isinstance(served, PoolingService):
                assert isinstance(body, PoolingBody)
                return await self._pool(body, served)
            if isinstance(body, QueryBody):
                return await models.executor.run(self.size, _query, body, served.frontend)
            assert isinstance(body, GenerationBody)
            return await self._generate(body, served)

    def _parse(self, data: bytes, body_type: type[RequestBody]) -> tuple[RequestBody, int]:
        """Return the body, and its size in values."""
        values, body = check_structure(data, "the request body"), parse_body(data, body_type)
        self.size = len(data) + body.recall(self.state.responses, self.context.key)
        return body, values

    async def _load_or_unload(self, body: OllamaBody) -> Response:
        models = self.state.models
        await models.executor.run(self.size, check_fields, body)
        choice = await models.choose(body.model)
        if body.keep_alive_seconds == 0:
            models.expire(choice.slot)
            return json_response(body.empty_reply(choice.name, "unload"))
        async with models.lease(choice.slot, body.keep_alive_seconds):
            return json_response(body.empty_reply(choice.name, "load"))

    async def _pool(self, body: PoolingBody, service: PoolingService) -> Response:
        await self.state.models.executor.run(self.size, check_fields, body)
        return Response(await body.reply(service), media_type="application/json")

    async def _generate(self, body: GenerationBody, engine: EngineClient) -> Response | None:
        frontend, log = engine.frontend, self.context.log_fields
        try:
            request = await frontend.executor.run(self.size, self._request, body, frontend)
            self.slot.hold_replies(request.replies)
            generation = await engine.generate(request)
        except ContextLengthError as error:
            if not (body.stream and (events := body.overflow_events(error, frontend))):
                raise
            return Response(framed(events, "named"), headers={"content-type": "text/event-stream"})
        generation.load_seconds = self.load_seconds
        if self.state.settings.log_prompts:
            decode = generation.frontend.model.tokenizer.decode
            log["prompts"] = [decode(each.prompt) for each in generation.engine_requests]
        respond = self.responder.stream if body.stream else self.responder.whole
        try:
            await respond(generation, body.writer(generation))
        finally:
            if totals := generation.totals:
                log["prompt_tokens"] = totals.prompt_tokens
                log["cached_tokens"] = totals.cached_tokens
                log["completion_tokens"] = totals.completion_tokens
                log["tokens_per_step"] = round(totals.speculation.tokens_per_step, 2)
        return None

    def _request(self, body: GenerationBody, frontend: Frontend) -> GenerateRequest:
        check_fields(body, frontend.model.supports_reasoning)
        request = body.request_for(frontend)
        request = replace(request, body_bytes=self.size, adapter_name=self.adapter)
        return isolated(request, self.context.key, body.end_user)


def _query(body: QueryBody, frontend: Frontend) -> Response:
    check_fields(body, frontend.model.supports_reasoning)
    return json_response(body.answer(frontend))
