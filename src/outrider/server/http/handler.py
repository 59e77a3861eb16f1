"""Handles every POST, from the first byte of its body to the last of its reply."""

from dataclasses import dataclass, replace

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.api.errors import ContextLengthError
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import GenerationBody, QueryBody
from outrider.server.dialects.body import parse_body
from outrider.server.dialects.model_names import require_served
from outrider.server.dialects.privacy import isolated
from outrider.server.http.admission import AdmissionSlot
from outrider.server.http.auth import CONTEXT_KEY, RequestContext
from outrider.server.http.responder import Responder, framed, json_response, unless_disconnected
from outrider.server.http.state import AppState
from outrider.system.json_limits import check_structure

# A parsed body takes this much more memory than its text for each value, up to a limit.
_BYTES_PER_VALUE, _MOST_GROWTH = 64, 32 << 20


@dataclass(frozen=True)
class PostHandler:
    """Answers one route as an ASGI app, so that a request keeps its slot while it streams."""

    state: AppState
    body_type: type[GenerationBody | QueryBody]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, responder = self.state, Responder(scope, receive, send)
        capacity = state.require_open().max_running + state.settings.max_queued_requests
        with state.admission.slot(capacity) as slot:
            data = await state.uploads.receive(Request(scope, receive))
            slot.hold_body(len(data))
            try:
                answering = self._answer(data, slot, responder, scope[CONTEXT_KEY])
                response = await unless_disconnected(receive, answering)
            except ClientDisconnect:
                if responder.begun:
                    return
                raise
        if response:
            await response(scope, receive, send)

    async def _answer(
        self, data: bytes, slot: AdmissionSlot, responder: Responder, context: RequestContext
    ) -> Response | None:
        """Return the answer to a query, or generate a reply and send it."""
        run = self.state.frontend.executor.run
        body, size, values = await run(len(data), self._parse, data, context.key)
        slot.hold_body(size + min(_BYTES_PER_VALUE * values, _MOST_GROWTH))
        if isinstance(body, QueryBody):
            return await run(size, lambda: json_response(body.answer(self.state.frontend)))
        try:
            request = await run(size, self._request, body, size, context.key)
            slot.hold_replies(request.replies)
            generation, log = await self.state.engine.generate(request), context.log_fields
        except ContextLengthError as error:
            if not (body.stream and (events := body.overflow_events(error, self.state.frontend))):
                raise
            return Response(
                framed(events, named=True), headers={"content-type": "text/event-stream"}
            )
        if self.state.settings.log_prompts:
            decode = generation.frontend.model.tokenizer.decode
            log["prompts"] = [decode(each.prompt) for each in generation.engine_requests]
        respond = responder.stream if body.stream else responder.whole
        try:
            await respond(generation, body.writer(generation))
        finally:
            if totals := generation.totals:
                log["prompt_tokens"] = totals.prompt_tokens
                log["cached_tokens"] = totals.cached_tokens
                log["completion_tokens"] = totals.completion_tokens
                log["tokens_per_step"] = round(totals.speculation.tokens_per_step, 2)
        return None

    def _parse(
        self, data: bytes, api_key: int | None
    ) -> tuple[GenerationBody | QueryBody, int, int]:
        """Return the body, its bytes with all that it refers to, and its size in values."""
        model, values = self.state.frontend.model, check_structure(data, "the request body")
        body = parse_body(data, self.body_type, model.supports_reasoning)
        assert isinstance(body, GenerationBody | QueryBody)
        require_served(body.model, model.config)
        return body, len(data) + body.recall(self.state.responses, api_key), values

    def _request(self, body: GenerationBody, size: int, api_key: int | None) -> GenerateRequest:
        request = replace(body.to_request(self.state.frontend.model.defaults), body_bytes=size)
        return isolated(request, api_key, body.end_user)
